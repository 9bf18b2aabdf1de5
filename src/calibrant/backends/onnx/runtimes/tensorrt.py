"""Has TensorRT-RTX parse a model and build its engine, which needs no GPU. Running it would, so that is simulated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

from calibrant.backends.onnx.runtimes.vendor import Refusal, VendorRunnable
from calibrant.backends.onnx.save import staging
from calibrant.data import Batch, Feed
from calibrant.errors import import_extra
from calibrant.evaluate.kernels import Audit
from calibrant.evaluate.runtime import Execution, Runtime


class TensorRtRunnable(VendorRunnable):
    title = "TensorRT-RTX"
    module = "tensorrt_rtx_bindings"

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        """The kernels as predicted, since TensorRT-RTX chooses its kernels only on the GPU."""
        try:
            execution = self._build(batch.feed if batch else None)
        except Refusal as refusal:
            return self.refused_audit(refusal, reasons, batch)
        runtime = Runtime(f"{self.title} {_import_tensorrt().__version__}", execution)
        return replace(super().kernels(reasons, batch), runtime=runtime)

    def _build(self, feed: Feed | None) -> Execution:
        """An engine needs the sizes of the inputs. Without a feed to give those that are free, it is only parsed."""
        trt = _import_tensorrt()
        logger = _logger()
        logger.errors.clear()
        builder = trt.Builder(logger)
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        with staging() as stage:
            if not parser.parse_from_file(str(stage.write(stage.skeleton(self.flattened)))):
                error = parser.get_error(0)
                raise Refusal(f"{error.node_operator()} {error.node_name()!r}: {error.desc()}")

            inputs = [network.get_input(index) for index in range(network.num_inputs)]
            free = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
            if free and feed is None:
                return Execution.PARSED
            config = builder.create_builder_config()
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)  # the oldest that has fp8
            if feed and free:
                config.add_optimization_profile(_profile(builder, free, feed))
            if builder.build_serialized_network(network, config) is None:
                raise Refusal(next(iter(logger.errors), "it builds no engine"))
        return Execution.BUILT


def _import_tensorrt() -> ModuleType:
    import_extra("tensorrt_rtx_libs", "tensorrt")  # loads the libraries that the bindings link to
    return import_extra(TensorRtRunnable.module, "tensorrt")


@cache
def _logger() -> Any:
    """One that keeps the errors and prints nothing. TensorRT holds on to the first logger that a process gives it."""
    trt = _import_tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors.append(message)

    return Logger()


def _profile(builder: Any, inputs: list[Any], feed: Feed) -> Any:
    """An optimization profile for just this feed."""
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        array = feed[tensor.name]
        if tensor.is_shape_tensor:
            values = array.ravel().tolist()
            profile.set_shape_input(tensor.name, values, values, values)
        else:
            profile.set_shape(tensor.name, array.shape, array.shape, array.shape)
    return profile
