"""A causal language model's checkpoint, run by transformers with one decoder layer in memory at a time.

- Its tensors: `files`, and `parameters`, which gives them to a module that holds none.
- How it computes: `anatomy` watches one call, and `model` then runs any decoder layer alone.
- What is built on that: `recording` for the walk, `gradients` for sensitivity, `generation`, and `activations`.
"""
