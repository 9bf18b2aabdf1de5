"""Says what was read from a source, and what was passed over."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.data.folders import natural_order
from calibrant.data.kinds import kind_of
from calibrant.data.options import Data
from calibrant.data.signatures import by_signature
from calibrant.data.sources import listing_of
from calibrant.data.spec import InputSpec
from calibrant.errors import some_names


@dataclass(frozen=True)
class PassedOver:
    name: str
    reason: str


@dataclass(frozen=True)
class ReadingSummary:
    """What a source's files are. With `max_batches`, only some of them are used."""

    source: str
    kind: str  # "array", "audio", "image" or "text"
    files: int
    passed_over: tuple[PassedOver, ...] = ()

    def __str__(self) -> str:
        noun = "file" if self.files == 1 else "files"
        parts = [f"{self.files} {self.kind} {noun} in {self.source}"]
        for reason in dict.fromkeys(entry.reason for entry in self.passed_over):
            names = [entry.name for entry in self.passed_over if entry.reason == reason]
            parts.append(f"passed over as {reason}: {some_names(names, 3)}")
        return "; ".join(parts)


def describe_reading(data: Data, specs: Sequence[InputSpec]) -> ReadingSummary | None:
    """The summary for a model with these inputs, or None if the data is not in files. It opens no file."""
    listing = listing_of(data, by_signature(specs)[""])
    if listing is None or not listing.files:
        return None
    kinds = dict.fromkeys(kind_of(file, data).value for file in listing.files)
    passed_over = []
    for file in sorted(listing.passed_over, key=natural_order):
        name = file.relative_to(data.source) if data.is_path else file
        passed_over.append(PassedOver(str(name), listing.passed_over[file].value))
    return ReadingSummary(str(data), " and ".join(kinds), len(listing.files), tuple(passed_over))
