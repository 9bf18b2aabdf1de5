"""How an image is resized and cut. Each rule rounds as the library that it follows does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

MAX_SIDE = 16384

Box = tuple[float, float, float, float]  # left, top, right, bottom
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


class Size(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height} x {self.width}"


@dataclass(frozen=True)
class Cut:
    """A part of an image is resized, and a window is taken from the result. Outside the image the window is black."""

    resized: Size
    window: Size
    top: int = 0
    left: int = 0
    part: Box = WHOLE  # as shares of the image's width and height

    @classmethod
    def centred(cls, resized: Size, window: Size) -> Cut:
        return cls(resized, window, (resized.height - window.height) // 2, (resized.width - window.width) // 2)

    def span(self, canvas: Size) -> Box:
        """What a canvas with the window in its top left corner spans, as shares of the image's width and height."""
        left, top, right, bottom = self.part
        pixel_width = (right - left) / self.resized.width
        pixel_height = (bottom - top) / self.resized.height
        return (
            left + self.left * pixel_width,
            top + self.top * pixel_height,
            left + (self.left + canvas.width) * pixel_width,
            top + (self.top + canvas.height) * pixel_height,
        )


def largest_centre(image: Size, output: Size) -> Cut:
    """The largest centred part that has the output's proportions, resized to it."""
    zoom = min(image.width / output.width, image.height / output.height)
    left = max(1 - output.width * zoom / image.width, 0) / 2
    top = max(1 - output.height * zoom / image.height, 0) / 2
    return Cut(output, output, part=(left, top, 1 - left, 1 - top))


def with_shortest_edge(image: Size, shortest: int) -> Size:
    """As in transformers and torchvision."""
    return _oriented_as(image, shortest, int(shortest * max(image) / min(image)))


def with_longest_edge(image: Size, longest: int) -> Size:
    """As in Segment Anything."""
    zoom = longest / max(image)
    return Size(max(int(image.height * zoom + 0.5), 1), max(int(image.width * zoom + 0.5), 1))


def with_both_edges(image: Size, shortest: int, longest: int) -> Size:
    """As in DETR: the short edge is `shortest`, unless the long one would then pass `longest`."""
    short: float = shortest
    if max(image) / min(image) * shortest > longest:
        short = longest * min(image) / max(image)
    if round(short) == min(image):
        return image
    return _oriented_as(image, max(round(short), 1), int(short * max(image) / min(image)))


def _oriented_as(image: Size, short: int, long: int) -> Size:
    return Size(long, short) if image.width < image.height else Size(short, long)
