"""Post-training quantization that is accurate, runs on integer kernels, and shows the evidence."""
