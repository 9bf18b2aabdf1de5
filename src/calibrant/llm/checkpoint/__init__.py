"""A causal language model's checkpoint, run by transformers with one decoder layer on the `device` at a time.

- Its tensors: `stored`, `files`, `roles`, and `parameters`, which gives them to a module that holds none.
- How it computes: `probe`, with `anatomy` and `calls`, watches one call, and `model` then runs any decoder layer alone.
- Mixtures: `stacks` gives each expert's matrices names of their own, and `experts` runs them one by one.
- Images: `vision` runs a vision-language model's encoders.
- What is built on that: `recording` for the walk, `gradients` for sensitivity, `generation`, and `activations`.
"""
