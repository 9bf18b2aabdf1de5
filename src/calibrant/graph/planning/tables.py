"""Rounds embedding tables, or lets one share the codes of the head that is tied to it."""

import numpy as np

from calibrant.core.algorithms.low_bit import clipped_grid
from calibrant.core.numerics import Scheme
from calibrant.graph.planning.entries import LayerPlan, TablePlan
from calibrant.graph.planning.weights import LayerContext

TABLE_SCHEME = Scheme("int8", symmetric=True, granularity="channel", narrow=True)


def narrow_table_scheme(block_size: int) -> Scheme:
    return Scheme("int4", symmetric=False, granularity="block", axis=1, block_size=block_size)


def shared_table(name: str, head: LayerPlan, context: LayerContext) -> TablePlan | None:
    """The table as a view of its tied head's codes, if they are in a form that can be gathered."""
    if head.grid is None or head.grid.scheme != TABLE_SCHEME or context.output_transform is not None:
        return None
    gain = context.input_transform.gain if context.input_transform else None
    return TablePlan(name, layer=head.name, gain=gain)


def rounded_table(name: str, values: np.ndarray, scheme: Scheme = TABLE_SCHEME) -> TablePlan:
    """Each row or block gets a scale. Columns differ in size too, and a factor for each costs next to nothing."""
    column_sizes = np.sqrt(np.einsum("rc,rc->c", values, values) / len(values))
    gain = None
    if np.isfinite(column_sizes.sum()):
        typical = np.median(column_sizes) or 1
        gain = np.maximum(column_sizes / typical, 1).astype(np.float32)
        values = values / gain
    if scheme.format.bits < 8:
        grid = clipped_grid(values, np.ones(values.shape[1], np.float32) if gain is None else gain**2, scheme)
    else:
        grid = scheme.fit(values)
    return TablePlan(name, grid, grid.quantize(values), gain=gain)
