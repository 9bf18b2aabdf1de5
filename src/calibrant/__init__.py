"""Post-training quantization that is accurate, runs on integer kernels, and shows the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from calibrant.version import __version__

if TYPE_CHECKING:
    from calibrant.calibrators import MSE, BatchPercentile, Calibrator, Entropy, MinMax, MovingAverage, Percentile
    from calibrant.data import Data
    from calibrant.errors import CalibrantError, CalibrantWarning
    from calibrant.measure.comparison import Comparison
    from calibrant.numerics import Scheme
    from calibrant.pipeline.calibrate import calibrate
    from calibrant.pipeline.compare import compare
    from calibrant.pipeline.quantize import quantize
    from calibrant.pipeline.result import Result
    from calibrant.planning.plan import Plan
    from calibrant.planning.recipe import Recipe
    from calibrant.stats import ActivationStats, Statistics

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
    "calibrators": ("MSE", "BatchPercentile", "Calibrator", "Entropy", "MinMax", "MovingAverage", "Percentile"),
    "data": ("Data",),
    "errors": ("CalibrantError", "CalibrantWarning"),
    "numerics": ("Scheme",),
    "pipeline.calibrate": ("calibrate",),
    "pipeline.compare": ("compare",),
    "pipeline.quantize": ("quantize",),
    "pipeline.result": ("Result",),
    "planning.plan": ("Plan",),
    "planning.recipe": ("Recipe",),
    "stats": ("ActivationStats", "Statistics"),
    "measure.comparison": ("Comparison",),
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
