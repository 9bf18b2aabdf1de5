"""Where the recipe meets the target: the schemes for one operator."""

from calibrant.core.network.layers import Layer
from calibrant.core.numerics import FORMATS, Scheme
from calibrant.core.recipes.settings import AUTO, NONE, Settings
from calibrant.errors import CalibrantError
from calibrant.graph.planning.target import Target


def weight_format(settings: Settings, target: Target) -> str:
    if settings.weights:
        chosen = settings.weights
    elif _is_float_format(settings.activations):
        chosen = settings.activations
    else:
        chosen = target.paired_weights.get(settings.activations, target.weights)[0]
    return _supported("weights", chosen, target.weights, target)


def activation_format(settings: Settings, target: Target) -> str:
    """The name of a number format, "dynamic" or "none"."""
    weights = weight_format(settings, target)
    # Kernels for blocks, and for fewer than 8 bits, take their input as floats.
    needs_float_input = FORMATS[weights].bits < 8 or _granularity(settings, weights) == "block"
    if settings.activations != AUTO:
        chosen = settings.activations
    elif needs_float_input:
        chosen = NONE
    elif _is_float_format(weights):
        chosen = weights
    else:
        chosen = next(name for name in target.activations if _can_pair(weights, name, target))

    if chosen != NONE and needs_float_input:
        raise CalibrantError(f"4-bit and blocked weights cannot go with {chosen} activations. Give --activations none.")
    if chosen != NONE and _is_float_format(weights) != _is_float_format(chosen):
        both = weights if _is_float_format(weights) else chosen
        raise CalibrantError(f"{weights} weights cannot go with {chosen} activations. Give {both} for both.")
    if not _can_pair(weights, chosen, target):
        fitting = " or ".join(target.paired_weights[chosen])
        raise CalibrantError(f"{target.name} takes no {weights} weights with activations of {chosen}. Give {fitting}.")
    return _supported("activations", chosen, target.activations, target)


def activation_scheme(settings: Settings, target: Target) -> Scheme | None:
    """None where activations have no static quantizer."""
    name = activation_format(settings, target)
    if name not in FORMATS:
        return None
    symmetric = _is_symmetric(settings.symmetric_activations, name in target.symmetric_activations, target)
    return Scheme(name, symmetric=symmetric)


def weight_scheme(layer: Layer, settings: Settings, target: Target) -> Scheme:
    """The scheme for the layer's matrix, whose first axis holds the outputs."""
    number = FORMATS[weight_format(settings, target)]
    granularity = _granularity(settings, number.name)
    if layer.axis is None or layer.op.kind in target.per_tensor_weights:
        granularity = "tensor"
    elif granularity == "block" and not layer.is_linear:
        granularity = "channel"

    block_size = settings.block_size or target.block_sizes[0]
    if granularity == "block":
        block_size = block_size_of(settings, target)

    # With only 16 codes, a zero point is worth its cost, and no code can be spared.
    has_codes_to_spare = number.signed and number.bits >= 8
    symmetric = _is_symmetric(settings.symmetric_weights, has_codes_to_spare, target)
    return Scheme(
        number.name,
        symmetric=symmetric,
        granularity=granularity,
        block_size=block_size,
        narrow=symmetric and has_codes_to_spare and not number.is_float,
        reduce_range=bool(settings.reduce_range) and number.bits == 8,
    )


def block_size_of(settings: Settings, target: Target) -> int:
    block_size = settings.block_size or target.block_sizes[0]
    if block_size not in target.block_sizes:
        sizes = ", ".join(map(str, sorted(target.block_sizes)))
        raise CalibrantError(f"{target.name} has no kernel for blocks of {block_size}. Choose from: {sizes}.")
    return block_size


def _can_pair(weights: str, activations: str, target: Target) -> bool:
    return weights in target.paired_weights.get(activations, target.weights)


def _is_float_format(name: str) -> bool:
    return name in FORMATS and FORMATS[name].is_float


def _granularity(settings: Settings, weights: str) -> str:
    if settings.granularity:
        return settings.granularity
    return "block" if FORMATS[weights].bits < 8 or settings.block_size else "channel"


def _is_symmetric(asked: bool | None, usual: bool, target: Target) -> bool:
    if target.symmetric_only:
        if asked is False:
            raise CalibrantError(f"{target.name} takes symmetric quantization only. Leave out the affine setting.")
        return True
    return usual if asked is None else asked


def _supported(what: str, name: str, known: tuple[str, ...], target: Target) -> str:
    if name not in known:
        raise CalibrantError(
            f"The target {target.name} takes no {name} {what}. Choose from {', '.join(known)}, or another --target."
        )
    return name
