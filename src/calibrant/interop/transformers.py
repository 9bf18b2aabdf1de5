"""Calibrant as a quantizer for the exporters of Hugging Face's transformers."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from calibrant.api.quantize import quantize
from calibrant.backends.onnx.load import LoadedModel
from calibrant.errors import CalibrantError, choose, import_extra
from calibrant.flow.result import Result
from calibrant.graph.jobs.backend import OneFile

import_extra("transformers.exporters", "transformers")

from transformers.exporters import ExportFormat, ExportQuantizer  # noqa: E402
from transformers.exporters.quantizers.base import CalibrationSet  # noqa: E402
from transformers.exporters.utils import onnx_feed  # noqa: E402

__all__ = ["CalibrantQuantizer"]

# The exporter gives the model and the data, and writes the result.
_NOT_OPTIONS = ("model", "data", "output", "resume")


class CalibrantQuantizer(ExportQuantizer):
    """Quantizes each graph that `OnnxExporter` makes. Pass it as `OnnxConfig(quantizer=...)`.

    Args:
        calibration_dataset: The model's keyword arguments for each batch, as tensors; for `export_for_generation`,
            those of `generate`. Without it the export's one sample calibrates, which is rarely enough.
        **options: Those of `calibrant.quantize`, such as `weights` or `min_sqnr`. `eval_data` has the same form as
            `calibration_dataset`.

    Attributes:
        results: The `Result` of each graph, with its evidence, in the order of their export.
    """

    supported_formats = (ExportFormat.ONNX,)

    def __init__(self, calibration_dataset: Iterable[Mapping[str, Any]] | None = None, **options: Any) -> None:
        super().__init__(calibration_dataset)
        known = [name for name in inspect.signature(quantize).parameters if name not in _NOT_OPTIONS]
        self._options = {choose("option", name, known): value for name, value in options.items()}
        self.results: list[Result] = []  # shared with the copy that the exporter makes for each graph

    def quantize(self, model: ir.Model, sample_inputs: dict[str, Any], export_format: ExportFormat) -> ir.Model:
        """Called by the exporter. It raises if the model has collapsed, or if a budget was set and not met.

        Args:
            model: The float graph. It is left unchanged.
            sample_inputs: What the graph was traced with.
            export_format: Always ONNX.
        """
        names = [str(value.name) for value in model.graph.inputs]

        def feeds(samples: Iterable[Any] | None) -> Iterable[Any]:
            converted = CalibrationSet(samples, sample_inputs, lambda sample: onnx_feed(names, sample))
            return iter(converted) if isinstance(samples, Iterator) else converted  # so it is still read only once

        options = dict(self._options)
        if options.get("eval_data") is not None:
            options["eval_data"] = feeds(options["eval_data"])
        result = quantize(model, feeds(self.calibration_dataset), **options)
        self.results.append(result)
        if result.budget_met is False:
            raise CalibrantError(
                "The budget was not met. Loosen it or give more samples, or take the closest model from `results[-1]`."
            )
        if result.comparison.verdict == "collapsed":
            raise CalibrantError("The model has collapsed. Give min_sqnr, or take it from `results[-1]`.")
        assert isinstance(result.output, OneFile) and isinstance(result.output.stored, LoadedModel)
        return result.output.stored.model.clone()
