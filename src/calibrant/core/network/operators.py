"""The roles that operators play. Every backend describes its operators by ONNX's names."""

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("LSTM", "GRU", "RNN")
CONTROL_FLOW = ("If", "Loop", "Scan")
QDQ = ("QuantizeLinear", "DequantizeLinear")

# They pick entries by value, so a small error can change which come out, and in what order.
DETECTION_POSTPROCESS = "litert.TFLite_Detection_PostProcess"
RANKING_SELECTORS = ("TopK", "NonMaxSuppression", DETECTION_POSTPROCESS)  # the best come first
SELECTORS = (*RANKING_SELECTORS, "NonZero", "Unique")

# They read a tensor's shape, and none of its values.
SHAPE_QUERIES = ("Shape", "Size")

# They give every value of their input, in another arrangement.
RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})

# They only move or select values, so their output can keep the grid of their first input.
MOVERS = RESHAPING | {"MaxPool", "Slice", "Split"}
