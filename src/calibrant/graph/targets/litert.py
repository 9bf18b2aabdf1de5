"""LiteRT, by its 8-bit quantization specification and the 16-bit mode that extends it.

Activations have one scale. Weights are symmetric int8 in [-127, 127] with a scale for each output channel.
"""

from collections.abc import Iterator

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import BIAS_INDEX, Layer, OperatorInput
from calibrant.core.network.operators import CONTROL_FLOW, MOVERS, QDQ, RESHAPING, SHAPE_QUERIES, WEIGHTED
from calibrant.core.numerics import Scheme
from calibrant.errors import CalibrantError
from calibrant.graph.planning.placement import FixedGrid, Operand, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_format
from calibrant.graph.planning.target import Preferences, Target
from calibrant.graph.targets.bias import LARGEST_INT32_BIAS, int32_where_joined
from calibrant.graph.targets.strategies.whole import quantize_whole

# In both sets, the kernel needs one grid for all inputs and outputs.
_ON_THE_INPUTS_GRID = MOVERS | {
    "AveragePool",
    "Expand",
    "Gather",
    "Pad",
    "ReduceMax",
    "ReduceMin",
    "Resize",
    "Tile",
    "litert.BATCH_TO_SPACE_ND",
    "litert.DEPTH_TO_SPACE",
    "litert.GATHER_ND",
    "litert.MIRROR_PAD",
    "litert.PAD",
    "litert.SLICE",
    "litert.SPACE_TO_BATCH_ND",
    "litert.SPACE_TO_DEPTH",
    "litert.STRIDED_SLICE",
    "litert.UNPACK",
}
_ON_THE_OUTPUTS_GRID = frozenset({"Concat", "Max", "Min", "litert.PACK", "litert.PADV2"})
# Exp, Log and the roots have int8 kernels too. The specification lacks them, and they magnify their input's rounding.
_ON_GRIDS_OF_THEIR_OWN = frozenset(
    {
        "Abs",
        "Add",
        "ArgMax",
        "ArgMin",
        "Clip",
        "Elu",
        "Gelu",
        "GlobalAveragePool",
        "HardSwish",
        "LeakyRelu",
        "LogSoftmax",
        "LpNormalization",
        "MatMul",
        "Mul",
        "PRelu",
        "ReduceMean",
        "ReduceSum",
        "Relu",
        "Sigmoid",
        "Softmax",
        "Sub",
        "Tanh",
        "litert.SQUARED_DIFFERENCE",
    }
)
_INTEGER_KERNELS = _ON_THE_INPUTS_GRID | _ON_THE_OUTPUTS_GRID | _ON_GRIDS_OF_THEIR_OWN
# By LiteRT's own names. PRELU has a kernel, which gives wrong results for slopes in int16.
_WITHOUT_INT16_KERNEL = frozenset(
    {
        "ARG_MAX",
        "ARG_MIN",
        "DEPTH_TO_SPACE",
        "ELU",
        "HARD_SWISH",
        "L2_NORMALIZATION",
        "LOG_SOFTMAX",
        "PRELU",
        "SPACE_TO_DEPTH",
        "SQUARED_DIFFERENCE",
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }
)
# TFLite Micro has these in float and int8 only, and a model that it runs must still load there.
_WITHOUT_INT16_ON_MICRO = frozenset(
    {
        "BATCH_TO_SPACE_ND",
        "GATHER",
        "GATHER_ND",
        "MIRROR_PAD",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "RESIZE_BILINEAR",
        "SPACE_TO_BATCH_ND",
    }
)
_LSTM = "litert.UNIDIRECTIONAL_SEQUENCE_LSTM"
_RECURRENT = (
    *(_LSTM, "litert.BIDIRECTIONAL_SEQUENCE_LSTM", "litert.LSTM"),
    *("litert.UNIDIRECTIONAL_SEQUENCE_RNN", "litert.BIDIRECTIONAL_SEQUENCE_RNN", "litert.RNN"),
)
_GATE_WEIGHTS = Scheme("int8", symmetric=True, narrow=True)  # the LSTM's kernel takes one scale for each matrix


def _why_float(network: Network, op: Op) -> str | None:
    if op.kind in _INTEGER_KERNELS or op.kind in (*SHAPE_QUERIES, *QDQ):
        return None
    if op.kind == _LSTM and op.attributes["is_plain"]:
        return None
    if network.floats.isdisjoint((*op.inputs, *op.outputs)):
        return None
    code = op.attributes.get("code", op.kind)
    if op.kind in WEIGHTED:
        return "its weight is no float32 constant"
    if op.kind in CONTROL_FLOW:
        return f"{code} hands floats to its subgraphs"
    return f"LiteRT's quantization specification has no integer kernel for {code}"


def _missing_kernel(layer: Layer) -> str | None:
    if layer.weight_index == 0:
        return "a weight on the left"
    if layer.op.input(BIAS_INDEX) and layer.bias is None:
        return "a bias that is computed"
    return None


def _place_quantizers(placement: Placement, target: Target) -> Quantizers:
    _refuse_other_schemes(placement)
    ops = [op for op in placement.network.ops if op.name not in placement.layers]
    in_int16 = [op for op in ops if activation_format(placement.settings[op.name], target) == "int16"]
    missing = _WITHOUT_INT16_KERNEL | _WITHOUT_INT16_ON_MICRO
    without_kernel = {op for op in in_int16 if op.attributes.get("code") in missing}
    quantizers = quantize_whole(placement, target, without_kernel)
    operands = [operand for operand in quantizers.operands if operand.slot.op.kind != _LSTM]
    return Quantizers(quantizers, [*operands, *_recurrent_weights(placement)])


def _recurrent_weights(placement: Placement) -> Iterator[Operand]:
    """They are stored as int8 also where the operator computes in float."""
    for op in placement.network.ops:
        if op.kind in _RECURRENT and not placement.settings[op.name].exclude:
            for position, name in enumerate(op.inputs):
                weight = placement.network.constants.get(name)
                if weight and weight.is_float and len(weight.shape) == 2 and name not in placement.defects:
                    yield Operand(OperatorInput(op, position), _GATE_WEIGHTS)


def _refuse_other_schemes(placement: Placement) -> None:
    for settings in (placement.defaults, *placement.settings.values()):
        if settings.granularity == "block" or settings.block_size:
            raise CalibrantError("litert has no kernel for int8 weights in blocks. Give --granularity channel.")
        if settings.symmetric_weights is False:
            raise CalibrantError("litert takes symmetric weights only. Leave out the affine setting.")
        if settings.symmetric_activations is False and settings.activations == "int16":
            raise CalibrantError("litert takes symmetric int16 activations only. Leave out the affine setting.")


LITERT = Target(
    name="litert",
    backend="litert",
    activations=("int8", "int16", "dynamic", "none"),
    weights=("int8",),
    place_quantizers=_place_quantizers,
    per_tensor_weights=frozenset({"MatMul"}),
    # A tensor that was always zero would otherwise get a scale of 1, and the next layer's bias steps to match.
    min_scales={"int8": 2e-8, "int16": 1e-10},
    missing_kernel=_missing_kernel,
    why_float=_why_float,
    rounds_unobserved_weights=True,
    needs_every_range=True,
    gathers_integers=True,
    bias_type=int32_where_joined,
    largest_bias_code=LARGEST_INT32_BIAS,
    keeps_grid=_ON_THE_INPUTS_GRID,
    passes_grid_back=RESHAPING | _ON_THE_OUTPUTS_GRID,
    needs_equal_grids=True,
    fixed_grids={
        ("LogSoftmax", "int8"): FixedGrid(16 / 256, 127),
        ("LpNormalization", "int8"): FixedGrid(1 / 128, 0),
        ("Sigmoid", "int8"): FixedGrid(1 / 256, -128),
        ("Sigmoid", "int16"): FixedGrid(1 / 32768, 0),
        ("Softmax", "int8"): FixedGrid(1 / 256, -128),
        ("Softmax", "int16"): FixedGrid(1 / 32768, 0),
        ("Tanh", "int8"): FixedGrid(1 / 128, 0),
        ("Tanh", "int16"): FixedGrid(1 / 32768, 0),
    },
    auto=Preferences(
        stays_integer=True,
        is_rescued=True,
        headroom={"int16": 2.0},  # one bit of sixteen, for values beyond those that calibration saw
    ),
)
