"""Statistics of activations that do not depend on batch order, and merge exactly."""

from calibrant.core.stats.activation import ActivationStats, add_summary, updates_of
from calibrant.core.stats.channels import DEFAULT_ROWS, ChannelStats
from calibrant.core.stats.compiling import kernel
from calibrant.core.stats.contents import BatchRecord
from calibrant.core.stats.gram import GramStats, InputRows
from calibrant.core.stats.histogram import Histogram
from calibrant.core.stats.statistics import Collector, Statistics, row_samples, sensitivities
from calibrant.core.stats.summary import Summary, as_float32, summarize
from calibrant.core.stats.tally import Tally
from calibrant.core.stats.views import View, Window

__all__ = [
    "DEFAULT_ROWS",
    "ActivationStats",
    "BatchRecord",
    "ChannelStats",
    "Collector",
    "GramStats",
    "Histogram",
    "InputRows",
    "Statistics",
    "Summary",
    "Tally",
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
