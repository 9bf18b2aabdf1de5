"""`quantize` and `compare`, which check their arguments and pick a flow."""
