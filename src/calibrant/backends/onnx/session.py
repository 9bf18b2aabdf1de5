"""ONNX Runtime sessions, with its failures worded for the user."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.installation import check_runtime
from calibrant.backends.onnx.save import WeightFolder, staging
from calibrant.data import Feed
from calibrant.errors import CalibrantError
from calibrant.support.parallel import default_threads

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
check_runtime()

import onnxruntime as ort  # noqa: E402

ORT_NAME = f"ONNX Runtime {ort.__version__}"

Providers = Sequence[Any] | None
Level = Literal["none", "extended", "all"]
_LEVELS = {"none": "ORT_DISABLE_ALL", "extended": "ORT_ENABLE_EXTENDED", "all": "ORT_ENABLE_ALL"}
_POOL_STEP = 64 << 20  # the most bytes by which the pool grows beyond what is asked for


class CompiledGraph(Exception):
    """A provider has compiled the graph, as TensorRT's does, so it cannot be saved and looked at."""


class Session:
    """A model that ONNX Runtime has loaded.

    Args:
        path: The model's file.
        name: What errors call it.
        providers: Execution providers. By default the CPU's.
        level: How far the runtime optimizes the graph.
        threads: For one run. By default one for each core.
        pooled: Take memory from the pool that such sessions share, for a model that runs as many segments.
        packed: Let the runtime copy weights into the layout of its kernels, which is faster and takes their memory.
        optimized_to: A file to save the optimized graph to.
        add_provider: Adds a provider that is a plug-in to the session's options. It takes the place of `providers`.
    """

    def __init__(
        self,
        path: Path,
        name: str,
        *,
        providers: Providers = None,
        level: Level = "all",
        threads: int | None = None,
        pooled: bool = False,
        packed: bool = True,
        optimized_to: Path | None = None,
        add_provider: Callable[[Any], None] | None = None,
    ) -> None:
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[level])
        options.intra_op_num_threads = threads or default_threads()
        options.log_severity_level = 4
        if pooled:
            _create_pool()
            options.enable_mem_pattern = False
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow other work
        if optimized_to:
            options.optimized_model_filepath = str(optimized_to)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.bin")
        if optimized_to or not packed:
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.name = name
        try:
            if add_provider:
                add_provider(options)
            chosen = None if add_provider else _available(providers)
            self.raw = ort.InferenceSession(path, options, chosen, enable_fallback=False)
        except CalibrantError:
            raise
        except Exception as error:  # the runtime's errors share no narrower base
            reason = str(error).replace(str(path), name)
            if optimized_to and "compiled nodes" in reason:
                raise CompiledGraph from error
            raise CalibrantError(f"ONNX Runtime cannot load {name}: {reason} Check it with onnx.checker.") from error
        _check_started(chosen or (), self.raw.get_providers())
        self.outputs = [output.name for output in self.raw.get_outputs()]
        self._inputs = [given.name for given in self.raw.get_inputs()]

    @classmethod
    def of(cls, model: ir.Model, name: str, stage: WeightFolder | None = None, **options: Any) -> Session:
        """A session of a model in memory. Models that share a `stage` write their common weights only once."""
        if stage is None:
            with staging() as temporary:
                return cls.of(model, name, temporary, **options)
        return cls(stage.write(stage.skeleton(model)), name, **options)

    def run(self, feed: Feed, origin: str) -> dict[str, Any]:
        """All outputs by name. `origin` names the batch in errors."""
        try:
            outputs = self.raw.run(None, {name: feed[name] for name in self._inputs if name in feed})
        except Exception as error:
            raise CalibrantError(
                f"{self.name} fails on {origin}: {error} Check that batch's shapes and values."
            ) from error
        return dict(zip(self.outputs, outputs, strict=True))


@cache
def _create_pool() -> None:
    """Memory for all `pooled` sessions. With an arena each they take far more, and with none a third longer."""
    where = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(Exception):  # the application has registered its own, which serves as well
        ort.create_and_register_allocator(where, ort.OrtArenaCfg({"max_power_of_two_extend_bytes": _POOL_STEP}))


def release_pool() -> None:
    """Give the unused part of that memory back to the system, which only a run can do."""
    x = ir.val("x", ir.DataType.FLOAT, [1])
    negation = ir.node("Neg", [x], outputs=[ir.val("y", ir.DataType.FLOAT, [1])])
    graph = ir.Graph([x], negation.outputs, nodes=[negation], opset_imports={"": 13}, name="release")
    model = ir.Model(graph, ir_version=7)
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    Session.of(model, "a probe", pooled=True, threads=1).raw.run(None, {"x": np.zeros(1, np.float32)}, options)


def _available(providers: Providers) -> list[Any]:
    chosen = [providers] if isinstance(providers, str) else list(providers or ["CPUExecutionProvider"])
    for name in map(_name_of, chosen):
        if name not in ort.get_available_providers():
            known = ", ".join(ort.get_available_providers())
            raise CalibrantError(f"This ONNX Runtime has no provider {name!r}. Choose from: {known}.")
    return chosen


def _check_started(chosen: Sequence[Any], started: Sequence[str]) -> None:
    """The runtime falls back to the CPU without an error."""
    for name in map(_name_of, chosen):
        if name not in started:
            raise CalibrantError(
                f"The provider {name} did not start, so the CPU would do its work. Check its device, driver and "
                "libraries, or leave the provider out."
            )


def _name_of(provider: Any) -> str:
    return provider if isinstance(provider, str) else provider[0]
