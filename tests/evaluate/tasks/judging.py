"""Judges arrays as if two models had given them, without running anything."""

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.stats import BatchRecord
from calibrant.data import Batch, Sample
from calibrant.evaluate.accuracy import AccuracyMeter, criteria_for


def network_of(names, producer="Identity"):
    ops = [Op(f"{name}_node", producer, ("x",), (name,)) for name in names]
    return Network(ops, ("x",), tuple(names), frozenset(names), frozenset(), {}, {}, "")


def images(count, side=64):
    return {"x": np.ones((1, 3, side, side), np.float32) * np.arange(count, dtype=np.float32).reshape(-1, 1, 1, 1)}


def judge(want, got=None, *, feed=None, labels=None, task=None, producer="Identity", metadata=None, **sample):
    """`want` and `got` are one batch's outputs, by name. Rows beyond the labels only fill the batch."""
    feed = feed or {"x": np.arange(len(next(iter(want.values()))), dtype=np.float32)}
    count = len(next(iter(feed.values())) if labels is None else labels)
    labels = [None] * count if labels is None else labels
    samples = tuple(Sample(f"sample {index}", label, **sample) for index, label in enumerate(labels))
    batch = Batch(BatchRecord(0, 0, count, "batch 0", False), feed, samples)
    meter = AccuracyMeter(
        criteria_for(
            network_of([name for name in want if "second run" not in name], producer),
            metadata or {},
            task,
            [(batch, want)],
            {},
        )
    )
    meter.add(batch, want, got or want)
    return meter.result()


def noisy(array, size, seed=1):
    return (array + size * np.random.default_rng(seed).standard_normal(array.shape)).astype(np.float32)
