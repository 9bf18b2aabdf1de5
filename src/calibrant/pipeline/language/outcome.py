"""What a checkpoint's `Result` is made of: the file that was written, the plan, and the account of the weights."""

from __future__ import annotations

import math
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibrant.backends.containers import Container, Role
from calibrant.backends.model import Stored
from calibrant.backends.torch.checkpoint.files import CheckpointFiles
from calibrant.errors import CalibrantError, printable
from calibrant.files import PathLike, atomic_folder, atomic_write
from calibrant.hub import check_output_folder
from calibrant.measure.comparison import Comparison
from calibrant.measure.figures import Details, with_details
from calibrant.measure.kernels import FloatWeight, WeightAccount
from calibrant.planning.entries import LayerPlan, Mode
from calibrant.planning.plan import Plan


@dataclass(frozen=True)
class WrittenOutput:
    """A model that is on disk already, since it may not fit in memory."""

    path: Path
    keeps_alive: object = None  # the temporary folder that holds it, if the user named no output

    @property
    def model(self) -> Any:
        raise CalibrantError("A language model's checkpoint is not held in memory. Use `save`, and load that.")

    @property
    def stored(self) -> Stored:
        raise CalibrantError("A language model is compared as it was written. Save the result, and give that path.")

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


@dataclass(frozen=True, eq=False, repr=False)
class CheckpointPlan(Plan):
    """Each tensor's type and the reason for it. The codes are only in the written model."""

    types: Mapping[str, str] = field(default_factory=dict)

    def save(self, path: PathLike) -> None:
        raise CalibrantError(f"A plan for {self.target} holds no codes, so it cannot be saved. Keep the model itself.")

    def to_dict(self) -> dict[str, Any]:
        document = super().to_dict()
        for layer in document["layers"]:
            layer["weights"] = None if layer["mode"] == Mode.FLOAT else self.types[layer["name"]]
        return document

    def __str__(self) -> str:
        return "\n".join(map(printable, [repr(self), *(f"{each.name}: {each.reason}" for each in self.layers)]))


def layer_plans(
    container: Container, types: Mapping[str, str], reasons: Mapping[str, str], rounds_inputs: bool
) -> list[LayerPlan]:
    plans = []
    for name, slot in container.slots.items():
        mode = Mode.DYNAMIC if rounds_inputs and slot.role is not Role.EXPERT else Mode.WEIGHTS
        if types[name] == container.float_type:
            mode = Mode.FLOAT
        plans.append(LayerPlan(name, _operator(slot.role), mode, f"{types[name]}; {reasons[name]}"))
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
    comparison = Comparison(files.name, target, files.size, container.size(types))
    return with_details(comparison, Details(weights=account, facts=[("types", _describe_types(container, types))]))


def _describe_types(container: Container, types: Mapping[str, str]) -> str:
    slots = container.slots.values()
    bits = 8 * sum(slot.options[types[slot.name]].size for slot in slots) / sum(math.prod(slot.shape) for slot in slots)
    counts = ", ".join(f"{count} {name}" for name, count in Counter(types.values()).most_common())
    return f"The matrices take {bits:.2f} bits for each weight: {counts}."


def _operator(role: Role) -> str:
    return "Gather" if role is Role.EMBEDDING else "MatMul"
