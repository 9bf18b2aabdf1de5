"""Runs the segments of a model one after another."""

from collections.abc import Iterator, Sequence
from typing import Any

from calibrant.backends.onnx.save import Stage
from calibrant.backends.onnx.segments import Segment
from calibrant.backends.onnx.session import Session
from calibrant.data import Feed


class Chain:
    def __init__(self, segments: Sequence[Segment], name: str, stage: Stage, **options: Any) -> None:
        self._steps = [
            (Session.of(segment.model, name, stage, pooled=True, **options), segment.kept)
            for segment in segments
            if segment.outputs
        ]

    def run(self, feed: Feed, origin: str) -> Iterator[Feed]:
        """Yields each segment's outputs, and then keeps only those that later ones read."""
        live = feed
        for session, kept in self._steps:
            fetched = session.run(live, origin)
            yield fetched
            live = {name: value for name, value in (live | fetched).items() if name in kept}
            del fetched
