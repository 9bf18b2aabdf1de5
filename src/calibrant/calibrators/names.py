"""The names that recipes and flags give to the built-in calibrators."""

from calibrant.calibrators.entropy import Entropy
from calibrant.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.calibrators.mse import MSE
from calibrant.calibrators.percentile import Percentile
from calibrant.calibrators.protocol import Calibrator
from calibrant.errors import CalibrantError, choose

CALIBRATORS: dict[str, type[Calibrator]] = {
    "minmax": MinMax,
    "moving-average": MovingAverage,
    "percentile": Percentile,
    "batch-percentile": BatchPercentile,
    "entropy": Entropy,
    "mse": MSE,
}


def as_calibrator(method: Calibrator | str, other_names: tuple[str, ...] = ()) -> Calibrator:
    """The calibrator that the user means.

    Args:
        method: A calibrator, or the name of a built-in one, which then has its default settings.
        other_names: Names that the caller deals with itself. They are listed too if `method` is unknown.
    """
    if isinstance(method, str):
        name = choose("method", method.replace("_", "-"), [*other_names, *CALIBRATORS])
        return CALIBRATORS[name]()
    if isinstance(method, type) or not isinstance(method, Calibrator):
        raise CalibrantError(
            f"{method!r} is not a calibrator. Give a name such as 'entropy', or an object (not a class) with "
            "compute_range(stats, scheme)."
        )
    return method
