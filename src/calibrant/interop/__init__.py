"""The interfaces and formats of other toolkits."""

import importlib
from types import ModuleType

__all__ = ["one", "onnxruntime", "tensorrt", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
