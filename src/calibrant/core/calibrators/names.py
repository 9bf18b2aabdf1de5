"""The names that recipes and flags give to the built-in calibrators."""

from typing import Any

from calibrant.core.calibrators.entropy import Entropy
from calibrant.core.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.core.calibrators.mse import MSE
from calibrant.core.calibrators.percentile import Percentile
from calibrant.core.calibrators.protocol import Calibrator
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
        method: A calibrator, or the name of a built-in one, perhaps with its first setting as in
            "percentile:99.99".
        other_names: Names that the caller deals with itself. They are listed too if `method` is unknown.
    """
    if isinstance(method, str):
        name, _, setting = method.partition(":")
        known = CALIBRATORS if setting else [*other_names, *CALIBRATORS]
        kind = CALIBRATORS[choose("method", name.replace("_", "-"), list(known))]
        return _with_setting(kind, name, setting) if setting else kind()
    if isinstance(method, type) or not isinstance(method, Calibrator):
        raise CalibrantError(
            f"{method!r} is not a calibrator. Give a name such as 'entropy', or an object (not a class) with "
            "compute_range(stats, scheme)."
        )
    return method


def _with_setting(kind: Any, name: str, setting: str) -> Calibrator:
    try:
        return kind(int(setting) if setting.isdigit() else float(setting))
    except CalibrantError:
        raise
    except (TypeError, ValueError) as error:
        raise CalibrantError(
            f"The method {name} does not take {setting!r}. Write it as in percentile:99.99."
        ) from error
