"""The passes that prepare a model. Each edits a flattened model in place, and keeps what it computes.

A tensor that keeps its name keeps its values, so the prepared model can be compared with the given one by name.
"""
