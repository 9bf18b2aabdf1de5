"""ONNX Runtime sessions, with its failures worded for the user."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.backends.onnx.save import Stage, staging
from calibrant.data import Feed
from calibrant.errors import CalibrantError
from calibrant.parallel import default_threads

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import

import onnxruntime as ort

Providers = Sequence[Any] | None
Level = Literal["none", "extended", "all"]
_LEVELS = {"none": "ORT_DISABLE_ALL", "extended": "ORT_ENABLE_EXTENDED", "all": "ORT_ENABLE_ALL"}


class Session:
    def __init__(
        self,
        path: Path,
        name: str,
        *,
        providers: Providers = None,
        level: Level = "all",
        threads: int | None = None,
        pooled: bool = False,
        optimized_to: Path | None = None,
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
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.name = name
        try:
            self.raw = ort.InferenceSession(path, options, _available(providers), enable_fallback=False)
        except CalibrantError:
            raise
        except Exception as error:  # the runtime's errors share no narrower base
            reason = str(error).replace(str(path), name)
            raise CalibrantError(f"ONNX Runtime cannot load {name}: {reason} Check it with onnx.checker.") from error
        self.outputs = [output.name for output in self.raw.get_outputs()]
        self._inputs = [given.name for given in self.raw.get_inputs()]

    @classmethod
    def of(cls, model: ir.Model | onnx.ModelProto, name: str, stage: Stage | None = None, **options: Any) -> Session:
        """A ModelProto is a skeleton of `stage`."""
        if stage is None:
            with staging() as temporary:
                return cls.of(model, name, temporary, **options)
        return cls(stage.write(stage.skeleton(model) if isinstance(model, ir.Model) else model), name, **options)

    def run(self, feed: Feed, origin: str) -> dict[str, Any]:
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
        ort.create_and_register_allocator(where, ort.OrtArenaCfg({"max_power_of_two_extend_bytes": 64 << 20}))


def release_pool() -> None:
    """Give the unused part of that memory back to the system, which only a run can do."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "release", [x], [y])
    model = onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)])
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    Session.of(model, "a probe", pooled=True, threads=1).raw.run(None, {"x": np.zeros(1, np.float32)}, options)


def _available(providers: Providers) -> list[Any]:
    chosen = [providers] if isinstance(providers, str) else list(providers or ["CPUExecutionProvider"])
    for provider in chosen:
        name = provider if isinstance(provider, str) else provider[0]
        if name not in ort.get_available_providers():
            known = ", ".join(ort.get_available_providers())
            raise CalibrantError(f"This ONNX Runtime has no provider {name!r}. Choose from: {known}.")
    return chosen
