"""`quantize_linear`: int8 linear layers for a module, planned by the same code as ONNX models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from calibrant.backends.torch.copying import with_settled_weights
from calibrant.backends.torch.describe import layer_name
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.int8_linear import Int8Linear
from calibrant.backends.torch.layers import (
    UNKNOWN_HOOK,
    check_module,
    fingerprint,
    is_linear,
    is_transposed_linear,
    linear_layers,
    other_matrices,
    python_parts,
    warn_of_scripted_parts,
    weight_computed_by,
)
from calibrant.backends.torch.model import TorchModel
from calibrant.core.calibrators import Calibrator
from calibrant.core.recipes.recipe import Recipe
from calibrant.core.stats import Statistics
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.planner import Planner
from calibrant.graph.targets.pytorch import PYTORCH

__all__ = ["Int8Linear", "quantize_linear"]


def quantize_linear(
    module: nn.Module,
    stats: Statistics,
    *,
    method: Calibrator | str = "auto",
    exclude: str | Sequence[str] = (),
    static: bool = False,
) -> nn.Module:
    """A copy in which linear layers are `Int8Linear`. Their forward hooks are kept. Warnings list what stays float.

    Args:
        module: It is left unchanged.
        stats: What `observe` gave for this module.
        method: "auto", a calibrator, or a calibrator's name.
        exclude: Names or globs of the layers to leave in float.
        static: Forbid the scale for each row that "auto" gives inputs whose rows differ much in size.
    """
    check_module(module)
    if not isinstance(stats, Statistics):
        raise CalibrantError(f"stats must be what observe(module, data) gives, not {type(stats).__name__}.")
    if stats.fingerprint and stats.fingerprint != fingerprint(module):
        raise CalibrantError(
            "The statistics come from another module or other weights. Pass those of observe(module, data)."
        )
    patterns = [exclude] if isinstance(exclude, str) else exclude
    rules = Recipe(method=method, row_scaling=not static).exclude(*patterns).rule_set

    module = with_settled_weights(module)
    layers = {name: layer for name, layer in linear_layers(module).items() if weight_computed_by(layer) != UNKNOWN_HOOK}
    with evaluating(module):
        model = TorchModel.of(module, layers)
        plan = Planner.of(model.network, rules, PYTORCH).with_statistics(stats).plan()
    warn_of_scripted_parts(module)
    for message in _what_stays_float(module, plan):
        warn(message)
    return model.write(plan, PYTORCH)


def _what_stays_float(module: nn.Module, plan: Plan) -> Iterator[str]:
    if not plan.layers:
        yield f"NOTHING WAS QUANTIZED: {type(module).__name__} has no plain linear layer."
    if left := [entry for entry in plan.layers if entry.mode.has_float_input and not entry.excluded]:
        listed = some_names([entry.name for entry in left])
        yield f"{len(left)} of {len(plan.layers)} linear layers stay float: {listed}. The first: {left[0].reason}."

    planned = {entry.name for entry in plan.layers}
    unplanned: dict[str, list[str]] = {}
    for name, part in python_parts(module):
        if layer_name(name) not in planned and (why := _why_unplanned(part)):
            unplanned.setdefault(why, []).append(layer_name(name))
    for why, names in unplanned.items():
        yield f"The weights of {some_names(names)} stay float, because {why}."
    if others := other_matrices(module):
        yield f"{some_names(others)} stay float, because they are in no linear layer."


def _why_unplanned(part: nn.Module) -> str | None:
    if is_linear(part):
        return "a hook computes them for each call"
    if isinstance(part, nn.Linear) or is_transposed_linear(part):
        return "these linear layers have a forward of their own"
    return None
