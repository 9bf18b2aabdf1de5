"""What an error in each matrix costs at the model's output, from one backward pass that goes layer by layer.

If a layer reads x, and g is the gradient by its output of -log p(y) for a token y drawn from the model, an error E in
its matrix adds about (g' E x)^2 / 2 to the KL divergence of each token. That is the Fisher approximation, as in
SqueezeLLM (Kim et al. 2023). Rows are rounded independently, so the cross terms cancel, and what is left is taken as

    sum over rows i of  s_i E_i H E_i' / 2

where H is the mean of |g|^2 x x' over tokens, and s_i is row i's share of g^2 |x|^2. The embedding is the same with
the roles swapped: a token picks a row, and the gradient by the hidden states stands for x.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np

from calibrant.core.stats import GramStats
from calibrant.data import Batch
from calibrant.flow.spill import Activations
from calibrant.flow.walk import temporary_store
from calibrant.llm.checkpoint.gradients import LayerTrace, backward, tracing
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel, DecoderLayer
from calibrant.llm.texts import first_tokens, token_count, tokens_of
from calibrant.support.parallel import parallel_map
from calibrant.support.progress import track

# Each takes about as long as two in the walk. More give a steadier estimate.
_TOKENS = 2560
_MEMORY_BUDGET = 256 << 20  # bytes of the decoder layers' inputs, which the way back needs


@dataclass(frozen=True, eq=False)
class MatrixSensitivity:
    """Sums over tokens. Adding two merges them."""

    hessian: GramStats  # of |g| x
    rows: np.ndarray  # of g^2 |x|^2, for each row of the matrix

    @classmethod
    def of_layer(cls, trace: LayerTrace) -> MatrixSensitivity:
        gradient_norms = np.sqrt(np.einsum("ti,ti->t", trace.gradients, trace.gradients))
        input_energy = np.einsum("tj,tj->t", trace.inputs, trace.inputs)
        rows = np.einsum("t,ti,ti->i", input_energy, trace.gradients, trace.gradients)
        return cls(GramStats.of(trace.inputs * gradient_norms[:, None]), rows)

    @classmethod
    def of_embedding(cls, tokens: np.ndarray, gradient: np.ndarray, vocabulary_size: int) -> MatrixSensitivity:
        gradients = gradient.reshape(tokens.size, -1)
        rows = np.bincount(tokens.ravel(), np.square(gradients).sum(axis=1), vocabulary_size)
        return cls(GramStats.of(gradients), rows)

    def __add__(self, other: MatrixSensitivity) -> MatrixSensitivity:
        return MatrixSensitivity(self.hessian + other.hessian, self.rows + other.rows)

    def plus_other_use(self, other: MatrixSensitivity) -> MatrixSensitivity:
        """For a tied matrix, which the same tokens use twice."""
        both = self + other
        return MatrixSensitivity(GramStats(self.hessian.count, both.hessian.gram), both.rows)


@dataclass
class _WindowPass:
    """One window on its way through the model and back."""

    window: Batch
    context: BatchContext
    inputs: Activations  # of each decoder layer, by its index
    gradient: np.ndarray | None = None  # by the output of the decoder layer that comes next on the way back


def sensitivities(
    model: CheckpointModel, windows: Sequence[Batch], names: Collection[str]
) -> Iterator[tuple[str, MatrixSensitivity]]:
    """For those of these matrices that text reaches, from the output back. The embedding comes last."""
    embedding = model.weight_name(model.embedding)
    as_head = None
    with temporary_store(_MEMORY_BUDGET) as store:
        chosen = _spread(windows)
        entered = model.enter([tokens_of(window) for window in chosen], model.files.read)
        passes = []
        for (hidden, context), window in zip(entered, chosen, strict=True):
            passes.append(_WindowPass(window, context, Activations(store, {})))
            passes[-1].inputs.add("0", hidden)

        for index in track(range(len(model.decoder_layers)), "Running the float model", len(model.decoder_layers)):
            with model.loaded(index, model.files.read) as decoder_layer:
                parallel_map(partial(_forward, decoder_layer, index), passes)
        for index in track(reversed(range(model.depth)), "Weighing the layers", model.depth):
            for name, sensitivity in _backward(model, index, passes, names):
                if name == embedding:
                    as_head = sensitivity
                else:
                    yield name, sensitivity

    if embedding is not None and embedding in names:
        each = (
            MatrixSensitivity.of_embedding(tokens_of(t.window), _gradient(t), model.vocabulary_size) for t in passes
        )
        as_table = reduce(add, each)
        yield embedding, as_head.plus_other_use(as_table) if as_head else as_table


def _spread(windows: Sequence[Batch]) -> list[Batch]:
    """Evenly spaced windows, the last among them, so that the user's text and the generated text both count."""
    step = max(token_count(windows) // _TOKENS, 1)
    return first_tokens(windows[::-step], _TOKENS)


def _forward(decoder_layer: DecoderLayer, index: int, window_pass: _WindowPass) -> None:
    window_pass.inputs.add(str(index + 1), decoder_layer.run(window_pass.inputs[str(index)], window_pass.context))


def _gradient(window_pass: _WindowPass) -> np.ndarray:
    assert window_pass.gradient is not None
    return window_pass.gradient


def _backward(
    model: CheckpointModel, index: int, passes: Sequence[_WindowPass], names: Collection[str]
) -> Iterator[tuple[str, MatrixSensitivity]]:
    def go_back(window_pass: _WindowPass) -> dict[str, LayerTrace]:
        result = backward(
            decoder_layer,
            window_pass.inputs[str(index)],
            window_pass.context,
            window_pass.gradient,
            seed=window_pass.window.record.position,
        )
        window_pass.gradient = result.gradient
        by_weight = {model.weight_name(layer) or "": trace for layer, trace in result.layers.items()}
        return {name: trace for name, trace in by_weight.items() if name in names}

    with model.loaded(index, model.files.read) as decoder_layer, tracing(decoder_layer):
        if index == len(model.decoder_layers):  # logits are large, so only one window's are held
            totals: dict[str, MatrixSensitivity] = {}
            for window_pass in passes:
                for name, trace in go_back(window_pass).items():
                    one = MatrixSensitivity.of_layer(trace)
                    totals[name] = totals[name] + one if name in totals else one
            yield from totals.items()
            return
        traces = parallel_map(go_back, passes)
    for name in traces[0]:
        yield name, reduce(add, (MatrixSensitivity.of_layer(each[name]) for each in traces))
