"""Runs the segments of a model one after another."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from calibrant.backends.onnx.save import WeightFolder
from calibrant.backends.onnx.segments import Segment
from calibrant.backends.onnx.session import Session
from calibrant.data import Feed


class StagedSegment(NamedTuple):
    """A segment whose weights lie on a stage. Unlike the segment, it can be pickled."""

    skeleton: bytes
    kept: frozenset[str]


def stage_segments(segments: Sequence[Segment], stage: WeightFolder) -> list[StagedSegment]:
    """Stage those segments that compute anything of use."""
    return [StagedSegment(stage.skeleton(segment.model), segment.kept) for segment in segments if segment.outputs]


class Chain:
    """A session for each segment. `options` go to `Session`."""

    def __init__(self, segments: Sequence[StagedSegment], name: str, stage: WeightFolder, **options: Any) -> None:
        self._links = [
            (Session(stage.write(segment.skeleton), name, pooled=True, **options), segment.kept) for segment in segments
        ]

    def run(self, feed: Feed, origin: str) -> Iterator[Feed]:
        """Yield each segment's outputs, and then keep only those that later ones read."""
        live = feed
        for session, kept in self._links:
            fetched = session.run(live, origin)
            yield fetched
            live = {name: value for name, value in (live | fetched).items() if name in kept}
            del fetched  # or it would stay in memory during the next run
