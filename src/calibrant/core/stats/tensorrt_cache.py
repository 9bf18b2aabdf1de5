"""TensorRT's calibration cache: a header, then a line `name: scale` for each tensor.

A scale is the bits of a float32 as eight hex digits. The header has one of three forms:

    TRT-<version>-<algorithm>       as in TRT-8601-EntropyCalibration2
    1                               the first entropy algorithm
    0 <cutoff> <quantile>           the legacy algorithm, with two float64 as sixteen hex digits each
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import webencodings

from calibrant.core.stats.activation import ActivationStats, add_summary
from calibrant.core.stats.statistics import Statistics
from calibrant.core.stats.summary import summarize
from calibrant.errors import CalibrantError
from calibrant.support.files import MAX_TEXT_BYTES, PathLike, decode_text, existing_file, read_bytes, write_bytes

DEFAULT_VERSION = "8601"
LARGEST_CODE = 127


class CalibrationAlgoType(IntEnum):
    """TensorRT's calibration algorithms, with its names and numbers."""

    LEGACY_CALIBRATION = 0
    ENTROPY_CALIBRATION = 1
    ENTROPY_CALIBRATION_2 = 2
    MINMAX_CALIBRATION = 3


_NAMES = {
    CalibrationAlgoType.LEGACY_CALIBRATION: "LegacyCalibration",
    CalibrationAlgoType.ENTROPY_CALIBRATION: "EntropyCalibration",
    CalibrationAlgoType.ENTROPY_CALIBRATION_2: "EntropyCalibration2",
    CalibrationAlgoType.MINMAX_CALIBRATION: "MinMaxCalibration",
}
_ALGORITHMS = {name.lower(): algorithm for algorithm, name in _NAMES.items()}
_NAMED_HEADER = re.compile(rf"TRT-([\w.]+)-({'|'.join(_ALGORITHMS)})", re.IGNORECASE | re.ASCII)
_LEGACY_HEADER = re.compile(r"0\s+([0-9a-f]{16})\s+([0-9a-f]{16})", re.IGNORECASE)
_ENTROPY_HEADER = "1"
_SCALE = re.compile("[0-9a-f]{8}|0", re.IGNORECASE)


class _Header(NamedTuple):
    algorithm: CalibrationAlgoType
    version: str | None = None
    quantile: float | None = None
    regression_cutoff: float | None = None


class _Original(NamedTuple):
    """The bytes that a cache was read from, and its header at that time."""

    header: str
    content: bytes


class CalibrationCache(Mapping[str, float]):
    """A TensorRT calibration cache: each tensor's name and scale. One that was read writes the same bytes again.

    Args:
        scales: For each tensor, the largest magnitude to represent divided by 127.
        algorithm: The algorithm that the header names. TensorRT ignores the cache of any other.
        version: The TensorRT version that the header names, as "10.3.0" or 100300.
        quantile: The legacy algorithm's quantile, from 0 to 1.
        regression_cutoff: The legacy algorithm's regression cutoff, from 0 to 1.
    """

    def __init__(
        self,
        scales: Mapping[str, float],
        algorithm: CalibrationAlgoType = CalibrationAlgoType.ENTROPY_CALIBRATION_2,
        *,
        version: str | int | None = DEFAULT_VERSION,
        quantile: float | None = None,
        regression_cutoff: float | None = None,
    ) -> None:
        self._scales = dict(scales)
        self.algorithm = CalibrationAlgoType(algorithm)
        self.version = None if version is None else _version_in_header(version)
        self.quantile = quantile
        self.regression_cutoff = regression_cutoff
        self._original: _Original | None = None

    def __getitem__(self, name: str) -> float:
        return self._scales[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scales)

    def __len__(self) -> int:
        return len(self._scales)

    def __repr__(self) -> str:
        return f"CalibrationCache({self.header}, {len(self)} tensors)"

    @property
    def header(self) -> str:
        """The cache's first line."""
        has_legacy_settings = self.quantile is not None and self.regression_cutoff is not None
        if self.algorithm == CalibrationAlgoType.LEGACY_CALIBRATION and has_legacy_settings:
            return f"0 {struct.pack('>d', self.regression_cutoff).hex()} {struct.pack('>d', self.quantile).hex()}"
        if self.algorithm == CalibrationAlgoType.ENTROPY_CALIBRATION:
            return _ENTROPY_HEADER
        return f"TRT-{self.version or DEFAULT_VERSION}-{_NAMES[self.algorithm]}"

    @classmethod
    def load(cls, path: PathLike) -> CalibrationCache:
        """Read a cache from a file.

        Args:
            path: A file that TensorRT or `save` wrote.
        """
        return cls._parse(read_bytes(path), path)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview) -> CalibrationCache:
        """Read a cache from memory.

        Args:
            content: What TensorRT passes to a calibrator's `write_calibration_cache`.
        """
        if len(content) > MAX_TEXT_BYTES:
            raise CalibrantError(f"The cache is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB. Check its source.")
        return cls._parse(bytes(content), "The cache")

    def to_bytes(self) -> bytes:
        """The cache as a calibrator's `read_calibration_cache` returns it."""
        if self._original is not None and self._original.header == self.header:
            return self._original.content
        lines = [self.header]
        for name, scale in self.items():
            if not name or "\n" in name or "\r" in name:
                raise CalibrantError(f"A cache cannot hold the name {name!r}. Rename that tensor.")
            lines.append(f"{name}: {struct.pack('>f', scale).hex()}")
        return "".join(f"{line}\n" for line in lines).encode()

    def save(self, path: PathLike) -> None:
        """Write the cache to a file.

        Args:
            path: Where to write it. An earlier file there is replaced only once the new one is whole.
        """
        write_bytes(path, self.to_bytes(), MAX_TEXT_BYTES)

    def to_statistics(self) -> Statistics:
        """Statistics whose extremes give exactly these scales. One that is not positive and finite is left out."""
        tensors = {}
        for name, scale in self.items():
            peak = scale * LARGEST_CODE
            if 0 < peak < math.inf:
                # Counting rounds the peak to float32, which would not give the same scale back.
                summary = replace(summarize([-peak, peak]), low=-peak, high=peak)
                tensors[name] = ActivationStats()
                add_summary(tensors[name], summary)
        return Statistics(tensors, rows=0)

    @classmethod
    def _parse(cls, content: bytes, origin: object) -> CalibrationCache:
        lines = _numbered_lines(decode_text(content, origin))
        _, first = next(lines, (0, ""))
        header = _parse_header(first)
        if header is None:
            raise CalibrantError(
                f"{origin} does not start like a TensorRT cache, as with TRT-8601-EntropyCalibration2."
            )
        cache = cls(_parse_scales(lines, origin), **header._asdict())
        cache._original = _Original(cache.header, content)
        return cache


def looks_like_cache(path: PathLike) -> bool:
    """Whether a file starts as a cache does, even one of an algorithm that is not known here."""
    with existing_file(path).open("rb") as file:
        start, _ = webencodings.decode(file.read(256), "utf-8", errors="ignore")
    _, first = next(_numbered_lines(start), (0, ""))
    return first.strip().upper().startswith("TRT-") or _parse_header(first) is not None


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. A cache that a C program wrote may end in a null character."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text.rstrip("\0")), 1):
        if line.strip():
            yield number, line


def _parse_header(line: str) -> _Header | None:
    line = line.strip()
    if line == _ENTROPY_HEADER:
        return _Header(CalibrationAlgoType.ENTROPY_CALIBRATION)
    if named := _NAMED_HEADER.fullmatch(line):
        version, name = named.groups()
        return _Header(_ALGORITHMS[name.lower()], version)
    if legacy := _LEGACY_HEADER.fullmatch(line):
        cutoff, quantile = struct.unpack(">dd", bytes.fromhex(legacy[1] + legacy[2]))
        return _Header(CalibrationAlgoType.LEGACY_CALIBRATION, quantile=quantile, regression_cutoff=cutoff)
    return None


def _parse_scales(lines: Iterable[tuple[int, str]], origin: object) -> dict[str, float]:
    scales: dict[str, float] = {}
    for number, line in lines:
        name, _, digits = line.rpartition(":")  # names may hold colons
        digits = digits.strip()
        if not name or not _SCALE.fullmatch(digits):
            raise CalibrantError(
                f"{origin}, line {number}, is not a name, a colon and 8 hex digits. Is the file truncated?"
            )
        (scale,) = struct.unpack(">f", bytes.fromhex(digits.zfill(8)))
        if name not in scales:
            scales[name] = scale
        elif scales[name] != scale and not math.isnan(scale):
            raise CalibrantError(f"{origin}, line {number}, gives {name!r} a second scale. Remove one of them.")
    return scales


def _version_in_header(version: str | int) -> str:
    """A version as a header has it: 8.6.1 is 8601, and 10.3 is 100300."""
    text = str(version).strip()
    if dotted := re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?(?:\.\d+)?", text):
        major, minor, patch = (int(part or 0) for part in dotted.groups())
        major_unit = 10000 if major >= 10 else 1000
        return str(major * major_unit + minor * 100 + patch)
    if not re.fullmatch(r"\d\w*", text):
        raise CalibrantError(f"{text!r} is not a TensorRT version. Write it as 10.3.0 or 100300.")
    return text
