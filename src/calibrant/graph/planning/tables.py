"""Rounds embedding tables, or lets one share the codes of the head that is tied to it."""

import numpy as np

from calibrant.core.numerics import Scheme
from calibrant.graph.planning.entries import LayerPlan, TablePlan
from calibrant.graph.planning.weights import LayerContext

TABLE_SCHEME = Scheme("int8", symmetric=True, granularity="channel", narrow=True)


def shared_table(name: str, head: LayerPlan, context: LayerContext) -> TablePlan | None:
    """The table as a view of its tied head's codes, if they are in a form that can be gathered."""
    if head.grid is None or head.grid.scheme != TABLE_SCHEME or context.output_transform is not None:
        return None
    gain = context.input_transform.gain if context.input_transform else None
    return TablePlan(name, layer=head.name, gain=gain)


def rounded_table(name: str, values: np.ndarray) -> TablePlan:
    """Each row gets a scale. Columns differ in size too, and a factor for each costs next to nothing."""
    column_sizes = np.sqrt(np.einsum("rc,rc->c", values, values) / len(values))
    gain = None
    if np.isfinite(column_sizes.sum()):
        typical = np.median(column_sizes) or 1
        gain = np.maximum(column_sizes / typical, 1).astype(np.float32)
        values = values / gain
    grid = TABLE_SCHEME.fit(values)
    return TablePlan(name, grid, grid.quantize(values), gain=gain)
