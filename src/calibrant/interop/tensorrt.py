"""TensorRT's calibrator interface and caches, without TensorRT or a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

from calibrant.backends.onnx.load import load
from calibrant.core.calibrators import Calibrator, Entropy, MinMax, as_calibrator
from calibrant.core.calibrators.percentile import magnitude_percentile
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats
from calibrant.core.stats.tensorrt_cache import DEFAULT_VERSION, CalibrationAlgoType, CalibrationCache
from calibrant.errors import CalibrantError, warn
from calibrant.graph.jobs.calibrate import calibrate as collect_statistics
from calibrant.interop.ranges import tensor_ranges

__all__ = [
    "CalibrationAlgoType",
    "CalibrationCache",
    "IInt8Calibrator",
    "IInt8EntropyCalibrator",
    "IInt8EntropyCalibrator2",
    "IInt8LegacyCalibrator",
    "IInt8MinMaxCalibrator",
    "calibrate",
    "to_cache",
]

_INT8 = Scheme("int8", symmetric=True)


class IInt8Calibrator:
    """Subclass one of the four kinds below, as with TensorRT, and hand it to `calibrate`."""

    def get_algorithm(self) -> CalibrationAlgoType:
        """How ranges are chosen, which the cache's header records."""
        raise CalibrantError(
            f"{type(self).__name__} must define get_algorithm(), or derive from one of the four kinds."
        )

    def get_batch_size(self) -> int:
        """Not used: the arrays of `get_batch` carry their batch axis."""
        return 1

    def get_batch(self, names: list[str]) -> Sequence[Any] | None:
        """One array or tensor for each name, in that order; None or [] at the end of the data.

        Args:
            names: The model's inputs.
        """
        raise CalibrantError(f"There is no usable cache, so {type(self).__name__} must define get_batch(names).")

    def read_calibration_cache(self) -> bytes | memoryview | None:
        """The content of an earlier cache, or None to calibrate."""
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Receives a newly computed cache.

        Args:
            cache: The bytes of its file.
        """


class IInt8EntropyCalibrator(IInt8Calibrator):
    """Chooses ranges as `calibrant.Entropy` does, under the header of TensorRT's first entropy calibrator."""

    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    """Chooses ranges as `calibrant.Entropy` does, under the header EntropyCalibration2."""

    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8MinMaxCalibrator(IInt8Calibrator):
    """Each range reaches the tensor's largest magnitude."""

    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    """Each range reaches a quantile of the tensor's magnitudes, or a share of the largest if that is less."""

    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.LEGACY_CALIBRATION

    def get_quantile(self) -> float:
        """The share of the magnitudes to keep, from 0 to 1."""
        return 0.99999

    def get_regression_cutoff(self) -> float:
        """The threshold is at most this share of the largest magnitude."""
        return 1.0


@dataclass(frozen=True)
class _Legacy:
    """threshold = min(that quantile of |x|, regression_cutoff * max |x|), or max |x| where that is 0."""

    quantile: float
    regression_cutoff: float

    def __post_init__(self) -> None:
        if not (0 <= self.quantile <= 1 and 0 <= self.regression_cutoff <= 1):
            raise CalibrantError(f"The quantile and regression cutoff are fractions from 0 to 1, unlike {vars(self)}.")

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        real = stats.without_masks()
        peak = max(-real.min_val, real.max_val)
        limit = min(magnitude_percentile(real, 100 * self.quantile), self.regression_cutoff * peak) or peak
        return -limit, limit


def calibrate(
    model: Any, calibrator: IInt8Calibrator, *, version: str | int | None = None, **options: Any
) -> CalibrationCache:
    """Drive a calibrator as TensorRT's builder does. If its cache suits it, no batch is asked for.

    Args:
        model: The float ONNX model: a path, ModelProto or onnx_ir.Model.
        calibrator: Gives the batches and any earlier cache, and receives the new one.
        version: The TensorRT version for the cache's header, such as "10.3.0" or 100300. A cache of another version
            then does not suit.
        **options: Further arguments of `calibrant.calibrate`, such as `workers`.
    """
    algorithm = CalibrationAlgoType(int(calibrator.get_algorithm()))
    method = _method(algorithm, calibrator)
    settings = asdict(method) if isinstance(method, _Legacy) else {}
    wanted = CalibrationCache({}, algorithm, version=version, **settings)
    cached = _suitable_cache(calibrator.read_calibration_cache(), wanted)
    if cached is not None:
        return cached

    loaded = load(model)
    names = [spec.name for spec in loaded.specs]
    stats = collect_statistics(loaded, _batches(calibrator, names), rows=0, **options)
    cache = CalibrationCache(to_cache(stats, method), algorithm, version=version or DEFAULT_VERSION, **settings)
    calibrator.write_calibration_cache(memoryview(cache.to_bytes()))
    return cache


def to_cache(
    stats: Any,
    method: Calibrator | str = "entropy",
    *,
    algorithm: CalibrationAlgoType | None = None,
    version: str | int = DEFAULT_VERSION,
) -> CalibrationCache:
    """A cache of symmetric int8 scales, from statistics.

    Args:
        stats: What `calibrant.calibrate` gave, or its .calib file.
        method: A calibrator, or a calibrator's name.
        algorithm: The calibrator that the header names. By default MinMax for that method, otherwise Entropy2.
        version: The TensorRT version for the header, such as "10.3.0" or 100300.
    """
    scales = {name: float(_INT8.grid(*ends).scale) for name, ends in tensor_ranges(stats, method, _INT8).items()}
    if algorithm is None:
        is_minmax = isinstance(as_calibrator(method), MinMax)
        algorithm = CalibrationAlgoType.MINMAX_CALIBRATION if is_minmax else CalibrationAlgoType.ENTROPY_CALIBRATION_2
    if algorithm == CalibrationAlgoType.LEGACY_CALIBRATION:
        raise CalibrantError(
            "A Legacy cache records a calibrator's settings. Pass an IInt8LegacyCalibrator to calibrate()."
        )
    return CalibrationCache(scales, algorithm, version=version)


def _method(algorithm: CalibrationAlgoType, calibrator: Any) -> Calibrator:
    if algorithm == CalibrationAlgoType.LEGACY_CALIBRATION:
        return _Legacy(float(calibrator.get_quantile()), float(calibrator.get_regression_cutoff()))
    if algorithm == CalibrationAlgoType.MINMAX_CALIBRATION:
        return MinMax()
    return Entropy()


def _suitable_cache(content: bytes | memoryview | None, wanted: CalibrationCache) -> CalibrationCache | None:
    if content is None or not len(content):
        return None
    try:
        cache = CalibrationCache.from_bytes(content)
    except CalibrantError as error:
        warn(f"{error} Calibrating again.")
        return None
    settings = ("algorithm", "quantile", "regression_cutoff")
    same_settings = all(getattr(cache, name) == getattr(wanted, name) for name in settings)
    same_version = cache.version is None or wanted.version is None or cache.version == wanted.version
    if same_settings and same_version and len(cache):
        return cache
    warn(f"The cache ({cache.header}) is empty or does not suit {wanted.header}. Calibrating again.")
    return None


def _batches(calibrator: IInt8Calibrator, names: list[str]) -> Iterator[Any]:
    while True:
        batch = calibrator.get_batch(list(names))
        is_sequence = isinstance(batch, list | tuple)
        if batch is None or (is_sequence and len(batch) == 0):
            return
        if hasattr(batch, "keys"):
            yield batch
        else:
            yield _by_name(batch if is_sequence else [batch], names)


def _by_name(arrays: Sequence[Any], names: list[str]) -> dict[str, Any]:
    if any(isinstance(array, Integral) or not hasattr(array, "shape") for array in arrays):
        raise CalibrantError(
            "get_batch returned a device address, which Calibrant cannot read. Return the data itself: one NumPy "
            f"array or PyTorch tensor for each of {names}."
        )
    if len(arrays) != len(names):
        raise CalibrantError(f"get_batch returned {len(arrays)} arrays. Return one for each of {names}, in that order.")
    return dict(zip(names, arrays, strict=True))
