"""ONNX Runtime's CPU provider."""

from calibrant.core.network.layers import Layer
from calibrant.core.network.operators import RECURRENT
from calibrant.graph.planning.target import Preferences, Target
from calibrant.graph.targets.bias import LARGEST_INT32_BIAS, int32_where_joined
from calibrant.graph.targets.strategies.chains import quantize_chains


def _missing_kernel(layer: Layer) -> str | None:
    if layer.weight_index == 0:
        return "a weight on the left"
    if layer.op.kind == "ConvTranspose":
        return "ConvTranspose"
    return None


ONNXRUNTIME = Target(
    name="onnxruntime",
    activations=("uint8", "int8", "uint16", "int16", "dynamic", "none"),
    weights=("int8", "uint8", "int16", "int4"),
    place_quantizers=quantize_chains,
    missing_kernel=_missing_kernel,
    saturates=True,
    quantizes_conv_outputs=True,
    gathers_integers=True,
    gathers_blocks=True,
    stored_only=frozenset(RECURRENT),
    bias_type=int32_where_joined,
    largest_bias_code=LARGEST_INT32_BIAS,
    integer_ops=frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu"}),
    integer_gates=frozenset({"HardSigmoid", "Sigmoid"}),
    auto=Preferences(scales_rows=True),
    runs_on_onnxruntime=True,
)
