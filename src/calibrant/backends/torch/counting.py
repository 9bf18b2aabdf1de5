"""Counts a tensor where it lies, with the same bins as the CPU kernel."""

from fractions import Fraction

import numpy as np
import torch

from calibrant.stats import kernels
from calibrant.stats.histogram import Histogram
from calibrant.stats.summary import Summary, summarize


def summarize_tensor(tensor: torch.Tensor) -> Summary:
    return summarize(tensor) if tensor.device.type == "cpu" else summarize_on_device(tensor)


def summarize_on_device(tensor: torch.Tensor) -> Summary:
    """Only the bins in use and a few numbers leave the device."""
    values = tensor.detach().reshape(-1).float()
    finite = values[torch.isfinite(values)]
    nans = int(torch.isnan(values).sum())
    infinities = values.numel() - finite.numel() - nans
    if not finite.numel():
        return Summary(nans=nans, infinities=infinities)
    bits = finite.view(torch.int32)
    magnitudes = bits & 0x7FFFFFFF
    ordered = (magnitudes >> kernels.DROPPED_BITS) ^ (bits >> 31)
    counts = torch.bincount(ordered[magnitudes != 0] + kernels.BINS // 2, minlength=1)
    bins = torch.nonzero(counts).reshape(-1)
    used = counts[bins].cpu().numpy()
    histogram = Histogram(
        (bins.cpu().numpy() - kernels.BINS // 2).astype(np.int32), used, finite.numel() - int(used.sum())
    )
    wide = finite if finite.device.type == "mps" else finite.double()  # Apple's GPUs have no float64
    low, high, total, squares = torch.stack([wide.min(), wide.max(), wide.sum(), wide @ wide]).tolist()
    return Summary(histogram, low + 0.0, high + 0.0, Fraction(total), Fraction(squares), nans, infinities)
