"""Runs the written file's weights beside the checkpoint's, a decoder layer at a time, and compares the logits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch

from calibrant.core.stats import as_float32
from calibrant.data import Batch
from calibrant.evaluate.accuracy import AccuracyMeter, Criteria
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.outputs import rule_for_logits
from calibrant.evaluate.tasks.language import LanguageModelling
from calibrant.evaluate.verdict import Finding, SampleRole, Verdict, findings_on_unlike_text
from calibrant.llm.checkpoint.activations import rounding_inputs
from calibrant.llm.checkpoint.calls import HIDDEN, State
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel, DecoderLayer
from calibrant.llm.checkpoint.parameters import Read
from calibrant.llm.container import Container, WrittenModel
from calibrant.llm.texts import code_windows, first_tokens, token_count, tokens_of
from calibrant.support.parallel import parallel_map
from calibrant.support.progress import track

LOGITS = "logits"
LOGITS_ON_CODE = "logits on Python code"

_REMEDY = "Rerun with a larger --max-size, or wider --weights."
_TOKENS_AT_ONCE = 8192  # whose hidden states are held; with fewer, the weights are read more often


@dataclass(frozen=True)
class _Version:
    """The float model or the written one."""

    model: CheckpointModel
    read: Read
    rounded_inputs: Sequence[str] = ()  # the weights whose layers read their inputs in int8

    def final_hidden(self, windows: Sequence[Batch], step: str) -> list[tuple[State, BatchContext]]:
        states = list(self.model.enter([tokens_of(window) for window in windows], self.read))
        for index in track(range(len(self.model.decoder_layers)), step, len(self.model.decoder_layers)):
            with self._loaded(index, self.read) as decoder_layer:
                states = parallel_map(partial(_advance, decoder_layer), states)
        return states

    def head(self) -> Callable[[State, BatchContext], np.ndarray]:
        """Gives logits. It holds its weights, so that the two versions can take turns."""
        model = self.model
        read = cache(lambda name: as_float32(self.read(name)))

        def on_all_cores(name: str, rows: torch.Tensor) -> torch.Tensor:
            return model.device.linear(rows, model.loaded_matrix(name))

        def logits(state: State, context: BatchContext) -> np.ndarray:
            with model.multiplying(model.anatomies[-1:], on_all_cores), self._loaded(model.depth - 1, read) as head:
                return head.run(state, context)[HIDDEN]

        return logits

    @contextmanager
    def _loaded(self, index: int, read: Read) -> Iterator[DecoderLayer]:
        layers = [self.model.layers[self.model.layer_of[name].name] for name in self.rounded_inputs]
        with self.model.loaded(index, read) as decoder_layer, rounding_inputs(layers):
            yield decoder_layer


def with_accuracy(
    comparison: Comparison,
    model: CheckpointModel,
    container: Container,
    written: WrittenModel,
    windows: Iterable[Batch],
    role: SampleRole,
    mostly_seen: bool = False,
) -> Comparison:
    """Measures on these windows, and on a second kind of text where the model has a tokenizer.

    `mostly_seen` says that most of the windows were calibrated on.
    """
    quantized = {name for name, type_name in written.types.items() if type_name != container.float_type}
    rounded_inputs = [name for name in model.layer_of if name in quantized] if written.rounds_inputs else []
    exact = _Version(model, model.files.read)
    rounded = _Version(model, written.read, rounded_inputs)
    meters = {name: _meter(name, model.vocabulary_size) for name in (LOGITS, LOGITS_ON_CODE)}

    def measure(text: Sequence[Batch], code: Sequence[Batch] = ()) -> None:
        both = [*text, *code]
        names = [LOGITS] * len(text) + [LOGITS_ON_CODE] * len(code)
        for (want, got), window, name in zip(_logits(exact, rounded, both), both, names, strict=True):
            meters[name].add(window, {name: want}, {name: got})

    remaining = iter(windows)
    text = first_tokens(remaining, _TOKENS_AT_ONCE)
    code = code_windows(model, token_count(text))
    measure(text, code)
    while text := first_tokens(remaining, _TOKENS_AT_ONCE):
        measure(text)

    accuracy = meters[LOGITS].result()
    on_code = meters[LOGITS_ON_CODE].result().evidence if code else ()
    outputs = [*accuracy.outputs, *(each.figures for each in on_code)]
    measured = replace(comparison, samples=accuracy.task.samples, outputs=outputs, accuracy=accuracy, remedy=_REMEDY)
    measured = measured.with_findings(*(finding for each in on_code for finding in findings_on_unlike_text(each)))
    for difference in written.differences:
        cause = f"the figures are those of the file's weights alone, and {difference}"
        measured = measured.with_findings(Finding(Verdict.UNMEASURED, cause, "Make it again from this checkpoint."))
    return measured.with_role(role, mostly_seen)


def _logits(exact: _Version, rounded: _Version, windows: Sequence[Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    float_states = exact.final_hidden(windows, "Verifying: the float model")
    rounded_states = rounded.final_hidden(windows, "Verifying: the written model")
    float_head = exact.head()
    rounded_head = rounded.head()
    for want, got in track(zip(float_states, rounded_states, strict=True), "Verifying: logits", len(windows)):
        yield float_head(*want), rounded_head(*got)


def _advance(decoder_layer: DecoderLayer, batch: tuple[State, BatchContext]) -> tuple[State, BatchContext]:
    state, context = batch
    return decoder_layer.run(state, context), context


def _meter(name: str, vocabulary: int) -> AccuracyMeter:
    return AccuracyMeter(Criteria(LanguageModelling((name,)), [rule_for_logits(name, vocabulary)]))
