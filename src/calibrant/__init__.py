"""Post-training quantization that is accurate, runs on integer kernels, and shows the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from calibrant.version import __version__

if TYPE_CHECKING:
    from calibrant.api.compare import compare
    from calibrant.api.quantize import quantize
    from calibrant.core.calibrators import MSE, BatchPercentile, Calibrator, Entropy, MinMax, MovingAverage, Percentile
    from calibrant.core.numerics import Scheme
    from calibrant.core.recipes.recipe import Recipe
    from calibrant.core.stats import ActivationStats, Statistics
    from calibrant.data import Data
    from calibrant.errors import CalibrantError, CalibrantWarning
    from calibrant.evaluate.comparison import Comparison
    from calibrant.flow.result import Result
    from calibrant.graph.jobs.calibrate import calibrate
    from calibrant.graph.planning.plan import Plan

__all__ = [
    "MSE",
    "ActivationStats",
    "BatchPercentile",
    "CalibrantError",
    "CalibrantWarning",
    "Calibrator",
    "Comparison",
    "Data",
    "Entropy",
    "MinMax",
    "MovingAverage",
    "Percentile",
    "Plan",
    "Recipe",
    "Result",
    "Scheme",
    "Statistics",
    "__version__",
    "calibrate",
    "compare",
    "quantize",
]

# Imported on first use, so that `import calibrant` and `calibrant --help` load nothing heavy.
_HOMES = {
    "core.calibrators": ("MSE", "BatchPercentile", "Calibrator", "Entropy", "MinMax", "MovingAverage", "Percentile"),
    "data": ("Data",),
    "errors": ("CalibrantError", "CalibrantWarning"),
    "core.numerics": ("Scheme",),
    "graph.jobs.calibrate": ("calibrate",),
    "api.compare": ("compare",),
    "api.quantize": ("quantize",),
    "flow.result": ("Result",),
    "graph.planning.plan": ("Plan",),
    "core.recipes.recipe": ("Recipe",),
    "core.stats": ("ActivationStats", "Statistics"),
    "evaluate.comparison": ("Comparison",),
}


def __getattr__(name: str) -> Any:
    if name in ("interop", "torch"):
        return importlib.import_module(f"calibrant.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"calibrant.{home}"), name)
    raise AttributeError(f"module 'calibrant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "interop", "torch"]
