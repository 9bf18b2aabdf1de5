"""ONNX models: loading, preparing, observing on ONNX Runtime, and writing plans into them."""
