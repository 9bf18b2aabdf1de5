"""Statistics of activations that do not depend on batch order, and merge exactly."""

from calibrant.stats.activation import ActivationStats
from calibrant.stats.channels import ChannelStats
from calibrant.stats.gram import GramStats
from calibrant.stats.statistics import BatchRecord, Collector, Statistics, row_samples
from calibrant.stats.views import View, Window

__all__ = [
    "ActivationStats",
    "BatchRecord",
    "ChannelStats",
    "Collector",
    "GramStats",
    "Statistics",
    "View",
    "Window",
    "row_samples",
]
