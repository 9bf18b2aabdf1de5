"""Statistics of activations that do not depend on batch order, and merge exactly."""

from calibrant.stats.activation import ActivationStats, add_summary, updates_of
from calibrant.stats.channels import DEFAULT_ROWS, ChannelStats
from calibrant.stats.compiling import kernel
from calibrant.stats.contents import BatchRecord
from calibrant.stats.gram import GramStats
from calibrant.stats.histogram import Histogram
from calibrant.stats.statistics import Collector, Statistics, row_samples, sensitivities
from calibrant.stats.summary import Summary, as_float32, summarize
from calibrant.stats.views import View, Window

__all__ = [
    "DEFAULT_ROWS",
    "ActivationStats",
    "BatchRecord",
    "ChannelStats",
    "Collector",
    "GramStats",
    "Histogram",
    "Statistics",
    "Summary",
    "View",
    "Window",
    "add_summary",
    "as_float32",
    "kernel",
    "row_samples",
    "sensitivities",
    "summarize",
    "updates_of",
]
