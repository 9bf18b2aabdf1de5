"""`Result`: a quantized model, with what was decided and what was measured."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.save import save
from calibrant.files import PathLike, refuse_overwrite
from calibrant.measure.comparison import Comparison
from calibrant.planning.plan import Plan
from calibrant.stats import Statistics


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`stats` is None if none were needed, and `budget_met` if no budget was set."""

    plan: Plan
    stats: Statistics | None
    comparison: Comparison
    budget_met: bool | None
    _model: ir.Model
    _inputs: list[Path]

    @property
    def model(self) -> onnx.ModelProto:
        """A new copy each time. Beyond 2 GB, use `save`."""
        return ir.to_proto(self._model)

    def save(self, path: PathLike) -> None:
        """Write the model. Beyond 2 GB its weights go to a second file beside it."""
        refuse_overwrite(path, self._inputs)
        save(self._model, path)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page that explains the result."""
        from calibrant.measure.report import write_report

        refuse_overwrite(path, self._inputs)
        write_report(path, self.comparison, self.plan)

    def to_dict(self) -> dict[str, Any]:
        return self.comparison.to_dict() | {"budget_met": self.budget_met, "plan": self.plan.to_dict()}

    def __str__(self) -> str:
        return str(self.comparison)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_()
