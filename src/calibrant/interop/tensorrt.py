"""TensorRT's calibrator interface and caches, without TensorRT or a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from calibrant.backends.onnx.load import load
from calibrant.calibrators import Calibrator, Entropy, MinMax, as_calibrator
from calibrant.calibrators.percentile import magnitude_percentile
from calibrant.errors import CalibrantError, warn
from calibrant.interop.ranges import tensor_ranges
from calibrant.numerics import Scheme
from calibrant.pipeline.calibrate import calibrate as collect_statistics
from calibrant.stats import ActivationStats
from calibrant.stats.tensorrt_cache import DEFAULT_VERSION, CalibrationAlgoType, CalibrationCache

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
        raise CalibrantError(
            f"{type(self).__name__} must define get_algorithm(), or derive from one of the four kinds."
        )

    def get_batch_size(self) -> int:
        """Not used: the arrays of `get_batch` carry their batch axis."""
        return 1

    def get_batch(self, names: list[str]) -> Sequence[Any] | None:
        """One array or tensor for each name, in that order; None or [] at the end of the data."""
        raise CalibrantError(f"There is no usable cache, so {type(self).__name__} must define get_batch(names).")

    def read_calibration_cache(self) -> bytes | memoryview | None:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Receives a newly computed cache."""


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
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

    With `version`, a cache of another TensorRT version does not suit. `options` go to `calibrant.calibrate`.
    """
    algorithm = CalibrationAlgoType(int(calibrator.get_algorithm()))
    method: Calibrator = MinMax() if algorithm == CalibrationAlgoType.MINMAX_CALIBRATION else Entropy()
    settings = {}
    if algorithm == CalibrationAlgoType.LEGACY_CALIBRATION:
        method = _Legacy(float(calibrator.get_quantile()), float(calibrator.get_regression_cutoff()))  # type: ignore[attr-defined]
        settings = vars(method)
    wanted = CalibrationCache({}, algorithm, version=version, **settings)
    if (cached := _suitable(calibrator.read_calibration_cache(), wanted)) is not None:
        return cached
    source = load(model)
    stats = collect_statistics(source, _batches(calibrator, [spec.name for spec in source.specs]), rows=0, **options)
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
    """A cache from statistics. Unless `algorithm` is given, its header is MinMax's for that method, else Entropy2's."""
    scales = {name: float(_INT8.grid(*ends).scale) for name, ends in tensor_ranges(stats, method, _INT8).items()}
    if algorithm is None:
        is_minmax = isinstance(as_calibrator(method), MinMax)
        algorithm = CalibrationAlgoType.MINMAX_CALIBRATION if is_minmax else CalibrationAlgoType.ENTROPY_CALIBRATION_2
    if algorithm == CalibrationAlgoType.LEGACY_CALIBRATION:
        raise CalibrantError(
            "A Legacy cache records a calibrator's settings. Pass an IInt8LegacyCalibrator to calibrate()."
        )
    return CalibrationCache(scales, algorithm, version=version)


def _suitable(content: bytes | memoryview | None, wanted: CalibrationCache) -> CalibrationCache | None:
    if content is None or not len(content):
        return None
    try:
        cache = CalibrationCache.from_bytes(content)
    except CalibrantError as error:
        warn(f"{error} Calibrating again.")
        return None
    same = all(getattr(cache, name) == getattr(wanted, name) for name in ("algorithm", "quantile", "regression_cutoff"))
    if same and len(cache) and (None in (cache.version, wanted.version) or cache.version == wanted.version):
        return cache
    warn(f"The cache ({cache.header}) is empty or does not suit {wanted.header}. Calibrating again.")
    return None


def _batches(calibrator: IInt8Calibrator, names: list[str]) -> Iterator[Any]:
    while (batch := calibrator.get_batch(list(names))) is not None and (not isinstance(batch, list | tuple) or batch):
        if hasattr(batch, "keys"):
            yield batch
            continue
        arrays = batch if isinstance(batch, list | tuple) else [batch]
        if any(isinstance(array, Integral) or not hasattr(array, "shape") for array in arrays):
            raise CalibrantError(
                "get_batch returned a device address, which Calibrant cannot read. Return the data itself: one NumPy "
                f"array or PyTorch tensor for each of {names}."
            )
        if len(arrays) != len(names):
            raise CalibrantError(
                f"get_batch returned {len(arrays)} arrays. Return one for each of {names}, in that order."
            )
        yield dict(zip(names, arrays, strict=True))
