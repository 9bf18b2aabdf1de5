"""A language model's checkpoint to GGUF or compressed-tensors, with one decoder block in memory at a time.

`job` runs the steps in this order, and `work` keeps what a killed run has finished:

1. `request`: what was asked for each tensor, and what cannot be done.
2. `texts`, with `prompts`: the tokens to calibrate on and to verify on.
3. `sensitivity` and `choosing`: each tensor's type.
4. `rounding`: the walk, which stores each tensor as it is solved.
5. `verification`: the written file against the checkpoint.
"""

from calibrant.pipeline.language.compare import compare_checkpoint
from calibrant.pipeline.language.job import quantize_checkpoint

__all__ = ["compare_checkpoint", "quantize_checkpoint"]
