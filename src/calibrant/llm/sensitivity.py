"""What an error in each matrix costs at the model's output, from one backward pass that goes layer by layer.

If a layer reads x, and g is the gradient by its output of -log p(y) for a token y drawn from the model, an error E in
its matrix adds about (g' E x)^2 / 2 to that token's KL divergence. That is the Fisher approximation, as in
SqueezeLLM (Kim et al. 2023). The errors of two rows are independent but for `row_feedback`,
and the cost is taken as

    sum over rows i of  s_i E_i H E_i' / 2

where H is the sum of |g|^2 x x' over tokens, and s_i is row i's share of g^2 |x|^2. The embedding is the same with
the roles swapped: a token picks a row, and the gradient by the hidden states stands for x.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from calibrant.data import Batch
from calibrant.flow.spill import Activations
from calibrant.flow.walk import temporary_store
from calibrant.llm.checkpoint.calls import HIDDEN, State
from calibrant.llm.checkpoint.gradients import LayerTrace, backward, tracing
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel, DecoderLayer
from calibrant.llm.texts import images_of, tokens_of
from calibrant.support.parallel import parallel_map
from calibrant.support.progress import track

# Each takes about as long as one and a half in the walk. More give a steadier estimate.
TOKENS = 2048
# They are the openings of many windows, which are more varied than a few whole ones and keep more cores busy.
_SHORTEST_PIECE = 128
_MEMORY_BUDGET = 256 << 20  # bytes of the decoder layers' inputs, which the way back needs


@dataclass(frozen=True, eq=False)
class MatrixSensitivity:
    """What some tokens tell of one matrix."""

    inputs: torch.Tensor  # |g| x, with a row for each token
    rows: torch.Tensor  # the sum of g^2 |x|^2, for each row of the matrix
    gradients: torch.Tensor | None = None  # g, where the rows may make up for each other
    largest_inputs: torch.Tensor | None = None  # the x that has the largest value, from each window

    @classmethod
    def of_layer(cls, trace: LayerTrace, keeps_gradients: bool) -> MatrixSensitivity:
        squares = trace.gradients**2
        input_energy = (trace.inputs**2).sum(dim=1)
        inputs = trace.inputs * squares.sum(dim=1, keepdim=True).sqrt()
        largest = trace.inputs[trace.inputs.abs().amax(dim=1).argmax()[None]]
        return cls(inputs, input_energy @ squares, trace.gradients if keeps_gradients else None, largest)

    @classmethod
    def of_embedding(cls, tokens: torch.Tensor, gradient: torch.Tensor, vocabulary_size: int) -> MatrixSensitivity:
        gradients = gradient.reshape(tokens.numel(), -1)
        rows = gradients.new_zeros(vocabulary_size).index_put_((tokens.flatten(),), (gradients**2).sum(dim=1), True)
        return cls(gradients, rows)

    @classmethod
    def joined(cls, parts: Sequence[MatrixSensitivity]) -> MatrixSensitivity:
        rows = torch.stack([part.rows for part in parts]).sum(dim=0)
        gradients = _joined([part.gradients for part in parts])
        largest_inputs = _joined([part.largest_inputs for part in parts])
        return cls(torch.cat([part.inputs for part in parts]), rows, gradients, largest_inputs)


def _joined(parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None


@dataclass
class _WindowPass:
    """One window on its way through the model and back."""

    seed: int
    context: BatchContext
    states: list[Activations]  # that each decoder layer got
    gradients: State | None = None  # by the state after the decoder layer that comes next on the way back


def sensitivities(
    model: CheckpointModel, windows: Sequence[Batch], names: Collection[str]
) -> Iterator[dict[str, MatrixSensitivity]]:
    """Of those of these matrices that text reaches: each decoder layer's, from the output back, then the embedding."""
    embedding = model.weight_name(model.embedding) or ""
    as_head = []
    with temporary_store(_MEMORY_BUDGET) as store:

        def keep(window_pass: _WindowPass, state: State) -> None:
            window_pass.states.append(Activations(store, {}))
            window_pass.states[-1].advance(state, kept=state)

        def forward(decoder_layer: DecoderLayer, window_pass: _WindowPass) -> None:
            keep(window_pass, decoder_layer.run(window_pass.states[-1], window_pass.context))

        passes = []
        for seed, (state, context) in enumerate(model.enter(_pieces(windows), model.files.read)):
            passes.append(_WindowPass(seed, context, []))
            keep(passes[-1], state)
        for index in track(range(len(model.decoder_layers)), "Running the float model", len(model.decoder_layers)):
            with model.loaded(index, model.files.read) as decoder_layer:
                parallel_map(partial(forward, decoder_layer), passes)
        for index in track(reversed(range(model.depth)), "Weighing the layers", model.depth):
            found = _backward(model, index, passes, names)
            as_head += [found.pop(embedding)] if embedding in found else []
            yield found

    if embedding in names:
        as_table = [
            MatrixSensitivity.of_embedding(
                each.context.tokens, model.device.tensor(each.gradients[HIDDEN]), model.vocabulary_size
            )
            for each in passes
            if each.gradients
        ]
        yield {embedding: MatrixSensitivity.joined([*as_head, *as_table])}


def _pieces(windows: Sequence[Batch]) -> list[np.ndarray]:
    """The openings of evenly spaced windows, so that the user's text and the generated text both count."""
    windows = [window for window in windows if not images_of(window)]  # an image cannot be cut short
    length = max(_SHORTEST_PIECE, TOKENS // len(windows))
    openings = [tokens_of(window)[:, :length] for window in windows]
    count = min(math.ceil(len(openings) * TOKENS / sum(each.size for each in openings)), len(openings))
    return [openings[index] for index in np.linspace(len(openings) - 1, 0, count).round().astype(int)[::-1]]


def _backward(
    model: CheckpointModel, index: int, passes: Sequence[_WindowPass], names: Collection[str]
) -> dict[str, MatrixSensitivity]:
    # An expert gets too few of the tokens for feedback between its rows, and the head's gradients are too large.
    linear = model.layer_of if index < len(model.decoder_layers) else {}

    def go_back(window_pass: _WindowPass) -> dict[str, MatrixSensitivity]:
        state = window_pass.states[index]
        result = backward(decoder_layer, state, window_pass.context, window_pass.gradients, window_pass.seed)
        window_pass.gradients = result.gradients
        traces = {name: trace for name, trace in result.matrices.items() if name in names}
        return {name: MatrixSensitivity.of_layer(trace, name in linear) for name, trace in traces.items()}

    with model.loaded(index, model.files.read) as decoder_layer, tracing(decoder_layer):
        by_window = parallel_map(go_back, passes)
    reached = dict.fromkeys(name for each in by_window for name in each)
    return {name: MatrixSensitivity.joined([each[name] for each in by_window if name in each]) for name in reached}
