"""The evidence: errors, kernels, goldens and the report."""
