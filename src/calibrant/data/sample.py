"""What is known about one sample besides its arrays: its name, its label, and how to show it to a person."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np


class Side(StrEnum):
    """A text's part in a pair whose two texts the model embeds one by one."""

    QUERY = "query"
    PASSAGE = "passage"


@dataclass(frozen=True, eq=False)
class Boxes:
    """The labelled objects in one image."""

    corners: np.ndarray  # (objects, 4): left, top, right and bottom, as shares of the image file's width and height
    classes: np.ndarray  # the data set's own category ids
    categories: dict[int, str]  # all of the data set's ids, and their names


@dataclass(frozen=True, eq=False)
class Sample:
    """One entry along a batch's first axis."""

    name: str  # such as "photos/cat.jpg" or "dev.tsv, line 12"
    label: Any = None  # a number, a text, an array or `Boxes`
    text: str | None = None
    image: Path | None = None
    # The part of the image file that the model's input spans: left, top, right and bottom, as shares of its width and
    # height. Padding takes it beyond 0 to 1.
    crop: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    second_text: str | None = None  # of a pair
    side: Side | None = None  # of a pair that was taken apart
    pair: str = ""  # the name of that pair
    prefix_tokens: int = 0  # how many of its first tokens come before the text itself, if it has a prefix
    file: Path | None = None  # the data file that it was read from
    # Where labels are text: the names of all the set's classes, sorted. Empty for data that can be read only once.
    classes: tuple[str, ...] = ()
    is_excerpt: bool = False  # one of several windows of a long recording, or a piece of a text that goes on
    is_chat: bool = False  # the text is a conversation, as the model's template writes it
    turn_starts: tuple[int, ...] = ()  # of a chat: where in its text the first question and the first answer begin
