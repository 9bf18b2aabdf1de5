"""The gradients that a backward pass starts from: random, and sized by what an error in each output costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.operators import SHAPE_QUERIES
from calibrant.data import Feed
from calibrant.evaluate.tasks import recognise
from calibrant.evaluate.tasks.classification import Classification
from calibrant.graph.gradients.backward import is_float, random_signs

# Puts KL divergence on the scale of the other errors: 0.01 nats, which is 1% of perplexity, counts as 30 dB.
_ERROR_PER_NAT = 0.1
_USUAL_LEAD = 3.0  # standard deviations: about that of the largest of a thousand random logits


def output_seeds(
    network: Network,
    metadata: Mapping[str, str],
    feed: Feed,
    values: Mapping[str, np.ndarray],
    random: np.random.Generator,
) -> dict[str, np.ndarray]:
    """By tensor. `values` are the activations that `feed` gave."""
    outputs = {name: values[name] for name in network.outputs if name in values}
    task = recognise(network, metadata, outputs, feed, inner=values) if outputs else None
    weights = task.error_weights(outputs, feed) if task else {}
    vocabulary_sizes = _vocabulary_sizes(network)
    seeds = {}
    for name, output in outputs.items():
        if is_float(output) and output.ndim > 1 and output.shape[-1] in vocabulary_sizes and output.size:
            seeds[name] = _fisher_seed(output, feed, random)
        elif name in weights:
            sizes = np.sqrt(weights[name])
            if isinstance(task, Classification):
                sizes = sizes / _lead_of_the_winner(output)
            seeds[name] = (random_signs(output.shape, random) * sizes).astype(np.float32)
    if seeds:
        return seeds
    # The model gives only labels or the like, so the floats that they are taken from stand in for them.
    for name in _last_floats(network, values):
        energy = float(np.sum(np.square(values[name], dtype=np.float64)))
        if 0 < energy < np.inf:
            seeds[name] = random_signs(values[name].shape, random) / np.float32(np.sqrt(energy))
    return seeds


def _lead_of_the_winner(logits: np.ndarray) -> float:
    """How many times further than usual the top class stands out, since that much more error changes no answer."""
    if logits.ndim != 2 or logits.min() >= 0 or not np.isfinite(logits).all():  # probabilities, or masked
        return 1.0
    leads = (logits.max(axis=1) - logits.mean(axis=1)) / (logits.std(axis=1) + 1e-30)
    return max(float(leads.mean()) / _USUAL_LEAD, 1.0)


def _vocabulary_sizes(network: Network) -> set[int]:
    """The rows of the largest embedding table, which an output of that width holds logits for."""
    tables = [network.constants.get(op.input(0)) for op in network.ops if op.kind == "Gather"]
    shapes = [table.shape for table in tables if table and table.is_float and len(table.shape) == 2]
    rows, columns = max(shapes, default=(0, 0))
    return {rows} if rows > 2 * columns else set()


def _fisher_seed(logits: np.ndarray, feed: Feed, random: np.random.Generator) -> np.ndarray:
    """The gradient of the log-probability of a token drawn from the model, for which E[(g . e)**2] is twice the KL.

    So only the differences between the logits of likely tokens count.
    """
    rows = logits.reshape(-1, logits.shape[-1]).astype(np.float32)
    rows -= rows.max(axis=1, keepdims=True)
    probabilities = np.exp(rows, out=rows)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    thresholds = random.random((len(rows), 1))
    drawn = np.minimum((probabilities.cumsum(axis=1) < thresholds).sum(axis=1), logits.shape[-1] - 1)
    probabilities[np.arange(len(rows)), drawn] -= 1

    mask = feed.get("attention_mask")
    is_real = mask.reshape(-1) != 0 if mask is not None and mask.size == len(rows) else np.ones(len(rows), bool)
    size = np.sqrt(_ERROR_PER_NAT / 2 / max(is_real.sum(), 1))
    probabilities *= (size * is_real[:, None]).astype(np.float32)
    return probabilities.reshape(logits.shape)


def _last_floats(network: Network, values: Mapping[str, np.ndarray]) -> Iterator[str]:
    pending = list(network.outputs)
    seen = set(pending)
    while pending:
        name = pending.pop(0)
        producer = network.producer.get(name)
        if is_float(values.get(name)):
            yield name
        elif producer is not None and producer.kind not in SHAPE_QUERIES:
            earlier = [given for given in producer.inputs if given not in seen and given not in network.constants]
            pending += earlier
            seen.update(earlier)
