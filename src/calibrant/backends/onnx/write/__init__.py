"""Writes a plan into an ONNX graph, as QuantizeLinear and DequantizeLinear nodes."""
