"""`Plan`: what was decided and why. With the float model, it is all that is needed to write the quantized one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from calibrant.core.network.adaptation import Adaptation
from calibrant.core.numerics import Scheme
from calibrant.errors import printable
from calibrant.graph.planning import plan_file
from calibrant.graph.planning.entries import (
    FLOAT_EDGES,
    ActivationPlan,
    ConstantPlan,
    EdgeTypes,
    LayerPlan,
    Rescaling,
    TablePlan,
)
from calibrant.support.files import PathLike


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Every decision of one run. It prints, saves and compares; `quantize(model, plan=plan)` replays it without data.

    Attributes:
        fingerprint: Identifies the float model's graph and weights. The plan fits no other.
        target: The name of the runtime that it was made for.
        recipe: The recipe that it followed, as `Recipe.save` writes it.
        layers: How each weighted operator computes, with its codes.
        activations: The quantizers on tensors.
        constants: Other constants that were rescaled or quantized.
        tables: The embedding tables that are stored as integers.
        rescalings: The tensors whose channels were rescaled.
        adaptation: The rewrites that the model got for its target, and the sizes that its inputs were fixed to.
        edges: The types that a LiteRT or Circle model takes and gives.
    """

    fingerprint: str
    target: str
    recipe: dict[str, Any]
    layers: list[LayerPlan] = field(default_factory=list)
    activations: list[ActivationPlan] = field(default_factory=list)
    constants: list[ConstantPlan] = field(default_factory=list)
    tables: list[TablePlan] = field(default_factory=list)
    rescalings: list[Rescaling] = field(default_factory=list)
    adaptation: Adaptation = field(default_factory=Adaptation)
    edges: EdgeTypes = FLOAT_EDGES

    def save(self, path: PathLike) -> None:
        """Write the plan, which is about as large as the quantized model.

        Args:
            path: The file to write.
        """
        plan_file.write(path, vars(self))

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        """Read a plan that this or an earlier release saved.

        Args:
            path: The file to read.
        """
        return cls(**plan_file.read(path))

    def to_dict(self) -> dict[str, Any]:
        """The decisions, without the weights, ready for JSON."""
        return {
            "target": self.target,
            "recipe": self.recipe,
            "layers": [
                {
                    "name": layer.name,
                    "op": layer.kind,
                    "mode": layer.mode.value,
                    "weights": layer.grid and str(layer.grid.scheme),
                    "reason": layer.reason,
                }
                for layer in self.layers
            ],
            "activations": [
                {
                    "tensor": activation.tensor,
                    "scheme": str(activation.grid.scheme),
                    "scale": float(activation.grid.scale),
                    "zero_point": int(activation.grid.zero_point),
                    "range": activation.grid.range,
                    "reason": activation.reason,
                }
                for activation in self.activations
                if activation.grid
            ],
            "tables": [{"name": table.name, "shared_with": table.layer} for table in self.tables],
        }

    def decisions(self) -> list[tuple[str, str, str]]:
        """For each tensor and layer: its name, its treatment, and the reason."""
        rows = []
        for activation in self.activations:
            treatment = f"{activation.grid.scheme.dtype} activation" if activation.grid else "rescaled"
            rows.append((activation.tensor, treatment, activation.reason))
        for layer in self.layers:
            treatment = f"{layer.mode}, {layer.grid.scheme}" if layer.grid else str(layer.mode)
            rows.append((layer.name, treatment, layer.reason))
        return rows

    def differences(self, other: Plan) -> list[str]:
        """The names of the layers and tensors that the two plans treat differently. Reasons do not count.

        Args:
            other: Another plan for the same model.
        """
        return sorted({name for name, _ in _digests(self) ^ _digests(other)})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return False
        same_model = self.fingerprint == other.fingerprint and self.adaptation == other.adaptation
        return same_model and (self.target, self.edges) == (other.target, other.edges) and not self.differences(other)

    def __repr__(self) -> str:
        counts = Counter(layer.mode for layer in self.layers)
        modes = ", ".join(f"{count} {mode}" for mode, count in counts.items())
        return f"Plan({self.target}: {modes or 'no layers'})"

    def __str__(self) -> str:
        return "\n".join(printable(line) for line in _lines(self))


def schemes_in(plan: Plan) -> set[Scheme]:
    """The schemes of all that the plan quantizes."""
    entries: list[Any] = [*plan.layers, *plan.activations, *plan.constants, *plan.tables]
    return {entry.grid.scheme for entry in entries if entry.grid}


def _lines(plan: Plan) -> Iterator[str]:
    yield repr(plan)
    for name, shape in plan.adaptation.input_shapes.items():
        yield f"{name}: fixed to the shape {shape}"
    for layer in plan.layers:
        weights = layer.grid.scheme if layer.grid else "float"
        yield f"{layer.name} ({layer.kind}): {layer.mode}, {weights}; {layer.reason}"
    for activation in plan.activations:
        if activation.grid:
            low, high = activation.grid.range
            yield f"{activation.tensor}: {activation.grid.scheme} on [{low:.4g}, {high:.4g}]; {activation.reason}"
    for table in plan.tables:
        yield f"{table.name}: gathered as integers"


def _digests(plan: Plan) -> set[tuple[str, str]]:
    """Each entry's name, with a digest of what it decides."""
    named: list[tuple[str, Any]] = []
    named += [(layer.name, layer) for layer in plan.layers]
    named += [(activation.tensor, activation) for activation in plan.activations]
    named += [(constant.op, constant) for constant in plan.constants]
    named += [(table.name, table) for table in plan.tables]
    return {(name, plan_file.digest(entry)) for name, entry in named}
