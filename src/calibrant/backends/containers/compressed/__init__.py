"""Checkpoints in the compressed-tensors format, as vLLM and transformers load them."""
