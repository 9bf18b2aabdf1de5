"""`Division`: the parts of an output, each of which is judged by itself so that none can hide another's error.

Parts come from three sources, and each can only split them further: the branches that the graph joins into the output,
what the task knows of its columns, and the sizes of its values (`tasks.parts`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.core.network.branches import Branches
from calibrant.evaluate.tasks.parts import PartLayout, describe_indices, find_layout, steady_axes
from calibrant.evaluate.tasks.task import Columns

_MOST_ROW_GROUPS = 64


@dataclass(frozen=True, eq=False)
class Division:
    """One axis goes over the columns, and all others together over the rows. A part is some columns of some rows.

    Attributes:
        layout: The axis of the columns, their parts, and what is mask or offset.
        row_branches: The branches along the other axes. Each combination of them is a group of rows.
        decoded: Whether the task reads each column.
        centres_rows: The columns are logits, so what all of a row share is neither signal nor error.
    """

    layout: PartLayout = field(default_factory=PartLayout)
    row_branches: Branches = field(default_factory=dict)
    decoded: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))
    centres_rows: bool = False

    @property
    def row_groups(self) -> int:
        return math.prod(self._branch_counts)

    @property
    def parts(self) -> int:
        """The number of parts. They are numbered by their group of rows, and then by their columns."""
        return self.row_groups * self.layout.parts

    def group_of_rows(self, shape: tuple[int, ...]) -> np.ndarray:
        """The group of each row of an array of this shape, in an array that lacks the axis of the columns."""
        groups = np.zeros([1] * len(shape), int)
        for (axis, branches), count in zip(self.row_branches.items(), self._branch_counts, strict=True):
            groups = groups * count
            if shape[axis : axis + 1] == branches.shape:
                groups = groups + branches.reshape([-1 if each == axis else 1 for each in range(len(shape))])
        groups = np.broadcast_to(groups, shape)
        return groups if self.layout.axis is None else groups[(slice(None),) * self.layout.axis + (0,)]

    def columns_of(self, part: int) -> np.ndarray:
        return np.flatnonzero(self.layout.part_of == part % self.layout.parts)

    def is_decoded(self, part: int) -> bool:
        return bool(np.broadcast_to(self.decoded, self.layout.part_of.shape)[self.columns_of(part)].all())

    def part_name(self, part: int) -> str:
        """Such as "columns 4 to 84, rows 0 to 99"; empty if there is only one part."""
        group, columns = divmod(part, self.layout.parts)
        chosen = np.unravel_index(group, self._branch_counts) if self.row_branches else ()
        rows = [
            describe_indices(branches == number, "row")
            for branches, number in zip(self.row_branches.values(), chosen, strict=True)
        ]
        return ", ".join(filter(None, [self.layout.part_name(columns), *rows]))

    @property
    def _branch_counts(self) -> list[int]:
        return [int(branches.max()) + 1 for branches in self.row_branches.values()]


def divide(
    examples: Sequence[np.ndarray], branches: Branches, known: Columns | None, is_decoded: bool, list_axis: int | None
) -> Division:
    """Find an output's parts.

    Args:
        examples: What the float model gave for a few batches, with NaN for padding.
        branches: Those that the graph joins into the first of them.
        known: What the task knows of the columns.
        is_decoded: Whether the task reads the output, where it does not tell its columns apart.
        list_axis: The axis of a list whose order may change, along which nothing has a fixed place.
    """
    shape = examples[0].shape
    fixed = {
        axis: numbers
        for axis, numbers in branches.items()
        if axis != list_axis and all(each.shape[axis : axis + 1] == numbers.shape for each in examples)
    }
    candidates = [axis for axis in steady_axes(examples) if axis != list_axis]
    usual = _usual_column_axis(shape, candidates)
    joined = [axis for axis in candidates if axis in fixed and usual is not None and shape[axis] <= shape[usual]]
    axis = known.axis if known else min(joined, key=shape.__getitem__, default=None)

    layout = find_layout(examples, candidates if axis is None else [axis] * (axis in candidates))
    if layout.axis is None:
        layout = with_columns(layout, usual if axis is None else axis, shape)
    if layout.axis is not None:
        kinds = [layout.part_of, fixed.pop(layout.axis, layout.part_of), known.kinds if known else layout.part_of]
        layout = replace(layout, part_of=np.unique(kinds, axis=1, return_inverse=True)[1].ravel())
    division = Division(layout, fixed, known.decoded if known else np.array([is_decoded]))
    return division if division.row_groups <= _MOST_ROW_GROUPS else replace(division, row_branches={})


def with_columns(layout: PartLayout, axis: int | None, shape: tuple[int, ...]) -> PartLayout:
    """A layout that has no axis, with this one. All its columns are alike."""
    if axis is None:
        return layout
    return PartLayout(layout.mask_limit, axis, np.zeros(shape[axis], int), np.full(shape[axis], layout.offsets[0]))


def _usual_column_axis(shape: tuple[int, ...], candidates: Sequence[int]) -> int | None:
    """The last, except in a map whose channels come first."""
    if len(shape) == 4 and 1 in candidates and abs(math.log(shape[2] / shape[3])) < abs(math.log(shape[1] / shape[2])):
        return 1
    return candidates[0] if candidates else None
