"""The evidence: errors, task scores, latency, kernels, the verdict on them, the report, and goldens."""
