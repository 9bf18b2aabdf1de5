"""The `.calib` file."""

from dataclasses import astuple

import numpy as np

from calibrant.archive import read_archive, write_archive
from calibrant.files import PathLike
from calibrant.stats.activation import ActivationStats, Extremes
from calibrant.stats.channels import ChannelStats
from calibrant.stats.statistics import BatchRecord, Statistics
from calibrant.stats.views import View, Window

KIND = "statistics"
VERSION = 1
_UPDATE = np.dtype([("low", "<f4"), ("high", "<f4"), ("decay", "<f8"), ("position", "<i8"), ("digest", "<u8")])
_CHANNEL_ARRAYS = ("low", "high", "keys", "rows")


def save_statistics(stats: Statistics, path: PathLike) -> None:
    arrays, tensors, views = {}, [], []
    for index, (name, tensor) in enumerate(stats.items()):
        histogram = tensor._summary.histogram
        tensors.append({"name": name, **tensor._scalars()})
        arrays[f"tensor.{index}.bins"] = histogram.bins
        arrays[f"tensor.{index}.counts"] = histogram.counts.astype(np.min_scalar_type(histogram.counts.max(initial=0)))
        arrays[f"tensor.{index}.updates"] = np.array(tensor._ordered_updates(), _UPDATE).view(np.uint8)
    for index, view in enumerate(sorted(stats._channels, key=repr)):
        channels = stats._channels[view]
        window = view.window and astuple(view.window)
        views.append({"tensor": view.tensor, "axis": view.axis, "window": window, "seen": channels.seen})
        arrays |= {f"view.{index}.{part}": array for part, array in channels.arrays().items()}
    content = {"fingerprint": stats.fingerprint, "rows": stats.rows, "batches": stats.batches}
    write_archive(path, KIND, VERSION, content | {"tensors": tensors, "views": views}, arrays)


def load_statistics(path: PathLike) -> Statistics:
    with read_archive(path, KIND, VERSION) as (content, arrays):
        stats = Statistics(fingerprint=content["fingerprint"], rows=content["rows"])
        stats._batches = [BatchRecord(*record) for record in content["batches"]]
        for index, entry in enumerate(content["tensors"]):
            bins, counts, updates = (arrays[f"tensor.{index}.{part}"] for part in ("bins", "counts", "updates"))
            stats._tensors[entry["name"]] = ActivationStats._restore(
                entry,
                bins.astype(np.int32),
                counts.astype(np.int64),
                [Extremes(*update) for update in updates.view(_UPDATE).tolist()],
            )
        for index, entry in enumerate(content["views"]):
            geometry = [tuple(part) if isinstance(part, list) else part for part in entry["window"] or ()]
            view = View(entry["tensor"], entry["axis"], Window(*geometry) if geometry else None)
            parts = {part: arrays.pop(f"view.{index}.{part}") for part in _CHANNEL_ARRAYS}
            stats._channels[view] = ChannelStats.restore(stats.rows, entry["seen"], parts)
        return stats
