"""`Likeness`: which samples are the same or nearly so, as the frames of a still camera are. Those count once."""

from __future__ import annotations

import numpy as np
import xxhash

from calibrant.data import Feed
from calibrant.data.spec import batch_rows

_SKETCH = 256  # the values of an input by which it is held against the others
_FEWEST_VALUES = 64  # in a smaller input, different samples can lie close together by chance
_MOST_SKETCHES = 2048  # comparing takes the square of this; further samples count as the same only if they are equal
# Squared distances, over the usual one between two samples, and over the variance within a picture.
_NEAR_THE_OTHERS = 0.01
_NEAR_IN_A_PICTURE = 0.001


class Likeness:
    def __init__(self) -> None:
        self._digests: list[tuple[int, ...]] = []
        # Samples can be near copies only if their other inputs are equal. By those, the samples' sketches.
        self._groups: dict[tuple[object, ...], dict[int, np.ndarray]] = {}
        self._are_pictures = False

    def add(self, feed: Feed, samples: int) -> None:
        rows = batch_rows(feed)
        for row in range(samples):
            arrays = [np.asarray(array[row] if array.shape[:1] == (rows,) else array) for array in feed.values()]
            if any(map(_is_signal, arrays)) and len(self._digests) < _MOST_SKETCHES:
                key = tuple(array.shape if _is_signal(array) else _digest(array) for array in arrays)
                signals = list(filter(_is_signal, arrays))
                self._groups.setdefault(key, {})[len(self._digests)] = np.concatenate(list(map(_sketch, signals)))
                self._are_pictures = len(signals) == 1 and signals[0].ndim == 3
            self._digests.append(tuple(map(_digest, arrays)))

    def add_as_one(self, digest: int, samples: int) -> None:
        """For samples that are not independent of each other, as the calls of one passage are."""
        self._digests += [(digest,)] * samples

    def identities(self) -> list[tuple[int, ...]]:
        """For each sample, something that is equal only for its copies."""
        identities = list(self._digests)
        for group in self._groups.values():
            numbers = list(group)
            is_near = _near(np.array(list(group.values())), self._are_pictures)
            originals: list[int] = []
            for index, number in enumerate(numbers):
                alike = np.flatnonzero(is_near[index, originals])
                if len(alike):
                    identities[number] = identities[numbers[originals[alike[0]]]]
                else:
                    originals.append(index)
        return identities


def _is_signal(array: np.ndarray) -> bool:
    """Its values are measurements, and not tokens."""
    return array.size >= _FEWEST_VALUES and (array.dtype.kind == "f" or array.dtype in (np.uint8, np.int8, np.int16))


def _sketch(array: np.ndarray) -> np.ndarray:
    places = np.random.default_rng(0).integers(array.size, size=_SKETCH)
    return np.nan_to_num(array.reshape(-1)[places].astype(np.float64), posinf=0, neginf=0)


def _near(sketches: np.ndarray, are_pictures: bool) -> np.ndarray:
    """For each pair. Each value counts by its own spread, so that one large column does not hide the others."""
    spreads = sketches.std(axis=0)
    distances = _squared_distances((sketches - sketches.mean(axis=0)) / np.where(spreads > 0, spreads, 1))
    is_near = distances < _NEAR_THE_OTHERS * np.median(distances)
    if are_pictures:  # where all show one scene, no two tell what the usual distance is
        is_near |= _squared_distances(sketches) < _NEAR_IN_A_PICTURE * sketches.var(axis=1)
    return is_near


def _squared_distances(rows: np.ndarray) -> np.ndarray:
    """As means over the values."""
    squares = np.square(rows).sum(axis=1)
    return np.maximum(squares[:, None] + squares - 2 * rows @ rows.T, 0) / rows.shape[1]


def _digest(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
