"""Where the recipe meets the target: the schemes for one operator."""

from typing import Any

from calibrant.errors import CalibrantError
from calibrant.numerics import FORMATS, Scheme
from calibrant.planning.layers import Layer
from calibrant.planning.placement import PlacedLayer
from calibrant.planning.recipe import Settings
from calibrant.planning.targets import Target


def weight_format(settings: Settings, target: Target) -> str:
    chosen = settings.weights or ("fp8" if settings.activations == "fp8" else target.weights[0])
    return _supported("weights", chosen, target.weights, target)


def activation_format(settings: Settings, target: Target) -> str:
    """A number format, "dynamic" or "none"."""
    weights, chosen = weight_format(settings, target), settings.activations
    alone = weights == "int4" or _granularity(settings, weights) == "block"
    if chosen == "auto":
        chosen = "none" if alone else "fp8" if weights == "fp8" else target.activations[0]
    if chosen != "none" and alone:
        raise CalibrantError(f"int4 and blocked weights cannot go with {chosen} activations. Give --activations none.")
    if chosen != "none" and (weights == "fp8") != (chosen == "fp8"):
        raise CalibrantError(f"{weights} weights cannot go with {chosen} activations. Give fp8 for both.")
    return _supported("activations", chosen, target.activations, target)


def activation_scheme(settings: Settings, target: Target) -> Scheme | None:
    name = activation_format(settings, target)
    if name not in FORMATS:
        return None
    symmetric = _symmetric(settings.symmetric_activations, name in target.symmetric_activations, target)
    return Scheme(name, symmetric=symmetric)


def weight_scheme(layer: Layer, settings: Settings, target: Target) -> Scheme:
    """For the layer's matrix, whose first axis holds the outputs."""
    name = weight_format(settings, target)
    granularity = _granularity(settings, name)
    if layer.axis is None or layer.op.kind in target.per_tensor_weights:
        granularity = "tensor"
    elif granularity == "block" and not layer.is_linear:
        granularity = "channel"
    block_size = settings.block_size or target.block_sizes[0]
    if granularity == "block" and block_size not in target.block_sizes:
        sizes = ", ".join(map(str, sorted(target.block_sizes)))
        raise CalibrantError(f"{target.name} has no kernel for blocks of {block_size}. Choose from: {sizes}.")
    symmetric = _symmetric(settings.symmetric_weights, name not in ("uint8", "int4"), target)
    return Scheme(
        name,
        symmetric=symmetric,
        granularity=granularity,
        block_size=block_size,
        narrow=symmetric and name in ("int8", "int16"),
        reduce_range=bool(settings.reduce_range) and FORMATS[name].bits == 8,
    )


def wider_settings(placed: PlacedLayer, target: Target) -> dict[str, Any] | None:
    """The changes that make a layer more precise without making it float, if the target has such a form."""
    assert placed.scheme
    if placed.scheme.format.bits < 8:
        return {"weights": "int8", "activations": "none"}
    if placed.mode == "weights":
        return None
    if "none" in target.activations:
        return {"weights": placed.scheme.dtype, "activations": "none"}
    return {"activations": "uint16"} if activation_format(placed.settings, target) == "uint8" else None


def _granularity(settings: Settings, weights: str) -> str:
    return settings.granularity or ("block" if weights == "int4" or settings.block_size else "channel")


def _symmetric(asked: bool | None, usual: bool, target: Target) -> bool:
    if asked is False and target.symmetric_only:
        raise CalibrantError(f"{target.name} takes symmetric quantization only. Leave out the affine setting.")
    return target.symmetric_only or (usual if asked is None else asked)


def _supported(what: str, name: str, known: tuple[str, ...], target: Target) -> str:
    if name not in known:
        raise CalibrantError(
            f"The target {target.name} takes no {name} {what}. Choose from {', '.join(known)}, or another --target."
        )
    return name
