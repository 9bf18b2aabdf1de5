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

    @property
    def span(self) -> Box:
        """What the window spans, as shares of the image's width and height."""
        left, top, right, bottom = self.part
        pixel_width = (right - left) / self.resized.width
        pixel_height = (bottom - top) / self.resized.height
        return (
            left + self.left * pixel_width,
            top + self.top * pixel_height,
            left + (self.left + self.window.width) * pixel_width,
            top + (self.top + self.window.height) * pixel_height,
        )


def largest_centre(image: Size, output: Size) -> Cut:
    """The largest centred part that has the output's proportions, resized to it."""
    zoom = min(image.width / output.width, image.height / output.height)
    left = max(1 - output.width * zoom / image.width, 0) / 2
    top = max(1 - output.height * zoom / image.height, 0) / 2
    return Cut(output, output, part=(left, top, 1 - left, 1 - top))


def with_shortest_edge(image: Size, shortest: int) -> Size:
    """As in torchvision."""
    longest = int(shortest * max(image) / min(image))
    return Size(longest, shortest) if image.width < image.height else Size(shortest, longest)
