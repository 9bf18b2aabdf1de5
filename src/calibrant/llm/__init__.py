"""The flow for a language model's checkpoint, which is solved and written one decoder layer at a time.

`job` runs the steps in this order, and `work` keeps what a killed run has finished:

1. `request`: what was asked for each tensor, and what cannot be done. `forecast` says what the rest will cost.
2. `texts`, with `prompts` and `illustrations`: the tokens to calibrate on and to verify on.
3. `sensitivity` and `choosing`: each tensor's type, and the feedback between its rows.
4. `rounding`: the walk. `solving`, with `routed` for experts, stores each tensor as a shard as soon as it is solved.
5. A `Container` (`gguf` or `compressed`) puts the shards together.
6. `verification`, with `served`: the written file against the checkpoint.

`checkpoint` runs the model for all of them.
"""
