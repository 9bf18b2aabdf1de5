"""The evidence: errors, comparisons, goldens and the report."""
