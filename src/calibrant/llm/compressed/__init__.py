"""Checkpoints in the compressed-tensors format, as vLLM and transformers load them."""

GROUP_SIZES = (128, 64, 32)  # those of vLLM's Marlin kernel
