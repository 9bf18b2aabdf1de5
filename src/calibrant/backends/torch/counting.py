"""Counts a tensor where it lies, with the same bins as the CPU kernel."""

from fractions import Fraction

import numpy as np
import torch

from calibrant.core.stats import Histogram, Summary, kernels, summarize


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
    wide = finite if finite.device.type == "mps" else finite.double()  # Apple's GPUs have no float64
    low, high, total, squares = torch.stack([wide.min(), wide.max(), wide.sum(), wide @ wide]).tolist()
    # Adding zero turns -0.0 into 0.0.
    return Summary(_histogram(finite), low + 0.0, high + 0.0, Fraction(total), Fraction(squares), nans, infinities)


def _histogram(finite: torch.Tensor) -> Histogram:
    """A value's bin is the leading bits of its magnitude, inverted if it is negative. Zeros are counted apart."""
    bits = finite.view(torch.int32)
    magnitudes = bits & 0x7FFFFFFF
    signed_bins = (magnitudes >> kernels.DROPPED_BITS) ^ (bits >> 31)
    middle = kernels.BINS // 2
    counts = torch.bincount(signed_bins[magnitudes != 0] + middle, minlength=1)
    used = torch.nonzero(counts).reshape(-1)
    used_counts = counts[used].cpu().numpy()
    zeros = finite.numel() - int(used_counts.sum())
    return Histogram((used.cpu().numpy() - middle).astype(np.int32), used_counts, zeros)
