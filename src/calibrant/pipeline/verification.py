"""Runs a quantized model beside its reference, and fills in a `Comparison`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from calibrant.backends.model import Run
from calibrant.backends.onnx.analysis import analyse
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.edit import all_nodes
from calibrant.backends.onnx.kernels import observed_kernels, predicted_kernels
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.normalize import flattened
from calibrant.backends.onnx.save import Stage
from calibrant.backends.onnx.session import Providers, Session
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.measure.comparison import Comparison
from calibrant.measure.metrics import OutputError
from calibrant.measure.timing import median_milliseconds
from calibrant.planning.target import Target
from calibrant.progress import track

_ANALYSED_BATCHES = 4
_SCORES = re.compile("logit|score|prob|class|pred|softmax", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|pool|feature|state|present|action|box", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Verifier:
    source: LoadedModel
    target: Target
    providers: Providers = None
    module: Run | None = None  # the PyTorch module that `source` was exported from

    def session(self, quantized: LoadedModel, stage: Stage | None = None) -> Session:
        """For another runtime's model, ONNX Runtime only simulates the rounding."""
        level = "all" if self.target.runs_on_onnxruntime else "none"
        return Session.of(quantized.model, quantized.name, stage, providers=self.providers, level=level)

    def float_session(self) -> Session:
        return Session.of(self.source.model, self.source.name, providers=self.providers)

    def unmeasured(self, quantized: LoadedModel) -> Comparison:
        return Comparison(self.source.name, self.target.name, self.source.size, quantized.size)

    def audit(self, quantized: LoadedModel, reasons: Mapping[str, str]) -> Comparison:
        """What can be known without data. `reasons` say why nodes were left in float."""
        model = flattened(quantized.model)
        network = describe(model)
        if not self.target.runs_on_onnxruntime:
            return replace(self.unmeasured(quantized), fusion="predicted", kernels=predicted_kernels(network, reasons))
        kernels = observed_kernels(model, network, quantized.name, reasons, self.providers)
        return replace(self.unmeasured(quantized), fusion="observed", kernels=kernels)

    def compare(
        self, quantized: LoadedModel, batches: Iterable[Batch], data: str, reasons: Mapping[str, str]
    ) -> Comparison:
        audited = self.audit(quantized, reasons)
        before, after = self.float_session(), self.session(quantized)
        if missing := [name for name in before.outputs if name not in after.outputs]:
            raise CalibrantError(
                f"{quantized.name} lacks the output {missing[0]!r} of {self.source.name}. Check the paths."
            )
        errors, samples = self.errors(), 0
        kept: list[Batch] = []
        for batch in track(batches, "Verifying"):
            feed, origin = batch.feed, batch.record.origin
            want, got = (self.module or before.run)(feed, origin), after.run(feed, origin)
            for name, error in errors.items():
                error.add(want[name], got[name], feed)
            samples += batch.record.samples
            kept += [batch] * (len(kept) < _ANALYSED_BATCHES)
        times: list[Any] = [None, None]
        if self.target.runs_on_onnxruntime:
            first = kept[0].feed, kept[0].record.origin
            times = median_milliseconds([partial(before.run, *first), partial(after.run, *first)])
        return replace(
            audited,
            data=data,
            samples=samples,
            outputs=[error.result() for error in errors.values()],
            float_latency_ms=times[0],
            quantized_latency_ms=times[1],
            _analyse=lambda: analyse(self.source, quantized, kept),
            _random_node=next(
                (node.name or node.op_type for node in all_nodes(self.source.model) if _draws(node)), None
            ),
        )

    def errors(self) -> dict[str, OutputError]:
        return {str(v.name): OutputError(str(v.name), _holds_scores(v)) for v in self.source.model.graph.outputs}


def _draws(node: ir.Node) -> bool:
    return node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) and "seed" not in node.attributes


def _holds_scores(output: ir.Value) -> bool:
    name, maker = str(output.name), output.producer()
    if _SCORES.search(name) or _FEATURES.search(name):
        return _SCORES.search(name) is not None
    while (
        maker is not None and maker.op_type in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze") and maker.inputs[0]
    ):
        maker = maker.inputs[0].producer()
    flat = output.shape is not None and len(output.shape) == 2
    return maker is not None and (
        maker.op_type in ("LogSoftmax", "Softmax") or (flat and maker.op_type in ("Add", "Gemm", "MatMul"))
    )
