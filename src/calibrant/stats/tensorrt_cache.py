"""TensorRT's calibration cache: a header, then one scale for each tensor."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import IntEnum

import webencodings

from calibrant.errors import CalibrantError
from calibrant.files import MAX_TEXT_BYTES, PathLike, atomic_write, decode_text, existing_file, read_bytes
from calibrant.stats.activation import ActivationStats, add_summary
from calibrant.stats.statistics import Statistics
from calibrant.stats.summary import summarize

DEFAULT_VERSION = "8601"
LARGEST_CODE = 127


class CalibrationAlgoType(IntEnum):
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
_HEADER = re.compile(
    rf"TRT-(?P<version>[\w.]+)-(?P<name>{'|'.join(_NAMES.values())})|1|0\s+(?P<cutoff>[0-9a-f]{{16}})\s+(?P<quantile>[0-9a-f]{{16}})",
    re.IGNORECASE,
)


class CalibrationCache(Mapping[str, float]):
    """Tensor name to scale, which is the largest magnitude over 127. A cache that was read writes the same bytes."""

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
        self.version = None if version is None else _version(version)
        self.quantile, self.regression_cutoff = quantile, regression_cutoff
        self._read: tuple[str, bytes] | None = None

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
        if self.algorithm == CalibrationAlgoType.LEGACY_CALIBRATION and None not in (
            self.quantile,
            self.regression_cutoff,
        ):
            return f"0 {struct.pack('>d', self.regression_cutoff).hex()} {struct.pack('>d', self.quantile).hex()}"
        if self.algorithm == CalibrationAlgoType.ENTROPY_CALIBRATION:
            return "1"
        return f"TRT-{self.version or DEFAULT_VERSION}-{_NAMES[self.algorithm]}"

    @classmethod
    def load(cls, path: PathLike) -> CalibrationCache:
        return cls._parse(read_bytes(path), path)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview) -> CalibrationCache:
        if len(content) > MAX_TEXT_BYTES:
            raise CalibrantError(f"The cache is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB. Check its source.")
        return cls._parse(bytes(content), "The cache")

    def to_bytes(self) -> bytes:
        if self._read and self._read[0] == self.header:
            return self._read[1]
        for name in self:
            if not name or "\n" in name or "\r" in name:
                raise CalibrantError(f"A cache cannot hold the name {name!r}. Rename that tensor.")
        lines = [self.header, *(f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in self.items())]
        return "".join(f"{line}\n" for line in lines).encode()

    def save(self, path: PathLike) -> None:
        with atomic_write(path) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_statistics(self) -> Statistics:
        """Statistics whose extremes give exactly these scales. One that is not positive and finite is left out."""
        tensors = {}
        for name, scale in self.items():
            if 0 < (peak := scale * LARGEST_CODE) < math.inf:
                tensors[name] = ActivationStats()
                add_summary(tensors[name], replace(summarize([-peak, peak]), low=-peak, high=peak))
        return Statistics(tensors, rows=0)

    @classmethod
    def _parse(cls, content: bytes, origin: object) -> CalibrationCache:
        text = decode_text(content, origin).rstrip("\0")
        lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
        header = _HEADER.fullmatch(lines[0][1].strip()) if lines else None
        if header is None:
            raise CalibrantError(
                f"{origin} does not start like a TensorRT cache, as with TRT-8601-EntropyCalibration2."
            )
        scales: dict[str, float] = {}
        for number, line in lines[1:]:
            name, _, digits = line.rpartition(":")
            if not name or not re.fullmatch("[0-9a-fA-F]{8}|0", digits.strip()):
                raise CalibrantError(
                    f"{origin}, line {number}, is not a name, a colon and 8 hex digits. Is the file truncated?"
                )
            scale = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))[0]
            if scales.setdefault(name, scale) != scale and not math.isnan(scale):
                raise CalibrantError(f"{origin}, line {number}, gives {name!r} a second scale. Remove one of them.")
        named = (kind for kind, name in _NAMES.items() if name.lower() == (header["name"] or "").lower())
        cutoff, quantile = (
            header[key] and struct.unpack(">d", bytes.fromhex(header[key]))[0] for key in ("cutoff", "quantile")
        )
        algorithm = next(named, None) if header["name"] else int(header[0][0])
        cache = cls(scales, algorithm, version=header["version"], quantile=quantile, regression_cutoff=cutoff)  # type: ignore[arg-type]
        cache._read = cache.header, content
        return cache


def looks_like_cache(path: PathLike) -> bool:
    with existing_file(path).open("rb") as file:
        start = file.read(256)
    text, _ = webencodings.decode(start, "utf-8", errors="ignore")
    first, _, _ = text.strip().replace("\r", "\n").partition("\n")
    return first.upper().startswith("TRT-") or _HEADER.fullmatch(first.strip()) is not None


def _version(version: str | int) -> str:
    """As a header has it: 8.6.1 is 8601, and 10.3 is 100300."""
    text = str(version).strip()
    if dotted := re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?(?:\.\d+)?", text):
        major, minor, patch = (int(part or 0) for part in dotted.groups())
        return str(major * (10000 if major >= 10 else 1000) + minor * 100 + patch)
    if not re.fullmatch(r"\d\w*", text):
        raise CalibrantError(f"{text!r} is not a TensorRT version. Write it as 10.3.0 or 100300.")
    return text
