"""The flow for graphs (ONNX, LiteRT, exported modules), which are planned whole and then written."""
