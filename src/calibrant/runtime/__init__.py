"""Running models on ONNX Runtime."""
