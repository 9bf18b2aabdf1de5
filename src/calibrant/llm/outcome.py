"""What a checkpoint's `Result` is made of: the file that was written, the plan, and the account of the weights."""

from __future__ import annotations

import math
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.core.recipes.settings import NONE
from calibrant.errors import CalibrantError, printable
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.kernels import FloatWeight, WeightAccount
from calibrant.hub import check_output_folder
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.container import Container, MatrixRole
from calibrant.support.files import PathLike, atomic_folder, atomic_write


@dataclass(frozen=True)
class WrittenOutput:
    """A model that is on disk already, since it may not fit in memory."""

    path: Path
    keeps_alive: object = None  # the temporary folder that holds it, if the user named no output

    def save(self, path: PathLike) -> None:
        if not self.path.exists():
            raise CalibrantError(f"The model was written to {self.path}, and is no longer there. Quantize it again.")
        if Path(path).exists() and self.path.samefile(path):
            return
        if self.path.is_dir():
            check_output_folder(path)
            with atomic_folder(path) as staged:
                shutil.copytree(self.path, staged, dirs_exist_ok=True)
        else:
            with atomic_write(path) as temporary:
                shutil.copyfile(self.path, temporary)


@dataclass(frozen=True)
class MatrixPlan:
    name: str
    op: str  # "MatMul", or "Gather" for the embedding
    mode: str  # "weights", "dynamic" if its inputs are rounded too, or "float"
    type: str
    reason: str


@dataclass(frozen=True, repr=False)
class CheckpointPlan:
    """Each matrix's type and the reason for it. The codes are only in the written model, so it cannot be replayed."""

    fingerprint: str
    target: str
    recipe: dict[str, Any]
    layers: Sequence[MatrixPlan]

    @property
    def types(self) -> dict[str, str]:
        return {layer.name: layer.type for layer in self.layers}

    def decisions(self) -> list[tuple[str, str, str]]:
        return [(layer.name, layer.mode, layer.reason) for layer in self.layers]

    def to_dict(self) -> dict[str, Any]:
        """With the keys that a graph's plan has."""
        layers = [
            {
                "name": layer.name,
                "op": layer.op,
                "mode": layer.mode,
                "weights": None if layer.mode == "float" else layer.type,
                "reason": layer.reason,
            }
            for layer in self.layers
        ]
        return {"target": self.target, "recipe": self.recipe, "layers": layers, "activations": [], "tables": []}

    def __repr__(self) -> str:
        counts = Counter(layer.mode for layer in self.layers)
        return f"Plan({self.target}: {', '.join(f'{count} {mode}' for mode, count in counts.items())})"

    def __str__(self) -> str:
        return "\n".join(map(printable, [repr(self), *(f"{each.name}: {each.reason}" for each in self.layers)]))


def matrix_plans(
    container: Container, types: Mapping[str, str], reasons: Mapping[str, str], rounds_inputs: bool
) -> list[MatrixPlan]:
    plans = []
    for name, slot in container.slots.items():
        mode = "dynamic" if rounds_inputs and slot.role is not MatrixRole.EXPERT else "weights"
        if types[name] == container.float_type:
            mode = "float"
        plans.append(MatrixPlan(name, _operator(slot.role), mode, types[name], f"{types[name]}; {reasons[name]}"))
    return plans


def unmeasured(
    files: CheckpointFiles, target: str, container: Container, types: Mapping[str, str], reasons: Mapping[str, str]
) -> Comparison:
    """The sizes, and what is left in float. `reasons` say why each slot has its type."""
    in_float = [
        FloatWeight(name, name, "MatMul", math.prod(files.shapes[name]) * files.dtypes[name].itemsize, reason)
        for name, reason in container.left_in_float.items()
    ]
    quantized_bytes = 0
    for name, slot in container.slots.items():
        size = slot.options[types[name]].size
        if types[name] == container.float_type:
            in_float.append(FloatWeight(name, name, _operator(slot.role), size, reasons[name]))
        else:
            quantized_bytes += size
    total = quantized_bytes + sum(weight.bytes for weight in in_float)
    in_float.sort(key=lambda weight: -weight.bytes)
    account = WeightAccount(total, quantized_bytes / total, None, in_float)
    facts = [("types", _describe_types(container, types)), *container.facts]
    return Comparison(files.name, target, files.size, container.size(types), weights=account, facts=facts)


def _describe_types(container: Container, types: Mapping[str, str]) -> str:
    slots = container.slots.values()
    bits = 8 * sum(slot.options[types[slot.name]].size for slot in slots) / sum(math.prod(slot.shape) for slot in slots)
    names = Counter("float" if name == NONE else name for name in types.values())
    counts = ", ".join(f"{count} {name}" for name, count in names.most_common())
    return f"The matrices take {bits:.2f} bits for each weight: {counts}."


def _operator(role: MatrixRole) -> str:
    return "Gather" if role is MatrixRole.EMBEDDING else "MatMul"
