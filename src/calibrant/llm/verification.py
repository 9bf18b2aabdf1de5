"""Compares the written model's logits with the checkpoint's.

They come from the format's own runtime where that is installed. Otherwise, and for windows with images, they are
simulated: the written weights run a decoder layer at a time, with the runtime's rounding of their inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import torch

from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.evaluate.accuracy import AccuracyMeter, Criteria
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.outputs import rule_for_logits
from calibrant.evaluate.tasks.language import LanguageModelling
from calibrant.evaluate.verdict import Finding, Verdict, findings_on_unlike_text
from calibrant.llm import texts
from calibrant.llm.checkpoint.calls import HIDDEN, State
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel, DecoderLayer
from calibrant.llm.checkpoint.parameters import Read
from calibrant.llm.container import InputRounding, Server, ServerError, WrittenModel
from calibrant.llm.served import as_served
from calibrant.support.parallel import parallel_map
from calibrant.support.progress import track

LOGITS = "logits"
LOGITS_AFTER_IMAGES = "logits after images"
LOGITS_ON_CODE = "logits on Python code"

_REMEDY = "Make it again with more bits for each weight."
_TOKENS_AT_ONCE = 8192  # whose hidden states are held; with fewer, the weights are read more often
_TOKENIZED = 2048  # tokens of the text whose splitting is compared, beside the code's


@dataclass(frozen=True)
class _Version:
    """The float model, or the simulation of the written one."""

    model: CheckpointModel
    name: str
    read: Read
    input_roundings: Mapping[str, InputRounding] = field(default_factory=dict)

    def logits(self, windows: Sequence[Batch]) -> Iterator[np.ndarray]:
        """For each window, from the first place that is reported on. Two versions may take turns."""
        states = self._final_hidden(windows) if windows else []
        head = self._head()
        return (
            head(*state)[:, texts.first_reported(window, self.model) :]
            for state, window in zip(states, windows, strict=True)
        )

    def _final_hidden(self, windows: Sequence[Batch]) -> list[tuple[State, BatchContext]]:
        model = self.model
        states = list(model.enter(list(map(texts.tokens_of, windows)), self.read, list(map(texts.images_of, windows))))
        for index in track(range(len(model.decoder_layers)), f"Verifying: {self.name}", len(model.decoder_layers)):
            rounding = model.anatomies[index : index + 1] if self.input_roundings else []
            with model.loaded(index, self.read) as decoder_layer, model.multiplying(rounding, self._multiply):
                states = parallel_map(partial(_advance, decoder_layer), states)
        return states

    def _head(self) -> Callable[[State, BatchContext], np.ndarray]:
        model = self.model
        held: dict[str, torch.Tensor] = {}

        def logits(state: State, context: BatchContext) -> np.ndarray:
            with (
                model.multiplying(model.anatomies[-1:], self._multiply),
                model.loaded(model.depth - 1, self.read, held) as head,
            ):
                return head.run(state, context)[HIDDEN]

        return logits

    def _multiply(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        rounding = self.input_roundings.get(name)
        return self.model.product(name, rounding(rows) if rounding else rows)


def with_accuracy(
    comparison: Comparison,
    model: CheckpointModel,
    windows: Iterable[Batch],
    written: WrittenModel | None,
    server: Server | None = None,
) -> Comparison:
    """Measures on these windows, and on a second kind of text where the model has a tokenizer.

    Args:
        comparison: What is known so far.
        model: The checkpoint.
        windows: What to report on.
        written: The written model's weights. Without them, there must be a server.
        server: The written model in its runtime.
    """
    remaining = iter(windows)
    first = texts.first_tokens(remaining, _TOKENS_AT_ONCE)
    code = texts.code_windows(model, texts.token_count(first))
    if server:
        plain = (window for window in first if not texts.images_of(window))
        try:
            comparison = as_served(comparison, model, server, [*texts.first_tokens(plain, _TOKENIZED), *code])
        except ServerError as error:
            remedy = f"Upgrade {server.name}, and verify again with calibrant compare."
            if written is None:
                raise CalibrantError(f"{server.name} does not run the file: {error}. {remedy}") from error
            comparison = comparison.with_findings(
                Finding(Verdict.UNMEASURED, f"{server.name} does not run it: {error}", remedy)
            )
            comparison = replace(comparison, runtime=comparison.runtime and replace(comparison.runtime, advice=""))
            server = None

    meters: dict[str, AccuracyMeter] = {}
    later = iter(lambda: texts.first_tokens(remaining, _TOKENS_AT_ONCE), [])
    for group in chain([[*first, *code]], later):
        for window, want, got in _logits(model, written, server, group):
            name = (
                LOGITS_AFTER_IMAGES if texts.images_of(window) else LOGITS_ON_CODE if texts.is_code(window) else LOGITS
            )
            meter = meters.setdefault(name, _meter(name, model.vocabulary_size))
            meter.add(texts.reported_part(window, model), {name: want}, {name: got})

    if server and LOGITS_AFTER_IMAGES in meters:
        comparison = comparison.with_fact("simulated", f"The {LOGITS_AFTER_IMAGES} are not from {server.name}.")
    accuracy, *others = (
        meters[name].result() for name in (LOGITS, LOGITS_AFTER_IMAGES, LOGITS_ON_CODE) if name in meters
    )
    unlike = [evidence for other in others for evidence in other.evidence]
    outputs = [*accuracy.outputs, *(each.figures for each in unlike)]
    remedy = comparison.remedy or _REMEDY
    measured = replace(comparison, samples=accuracy.task.samples, outputs=outputs, accuracy=accuracy, remedy=remedy)
    measured = measured.with_findings(*(finding for each in unlike for finding in findings_on_unlike_text(each)))
    return measured.with_findings(*_doubts(written, server)) if written else measured


def _logits(
    model: CheckpointModel, written: WrittenModel | None, server: Server | None, windows: Sequence[Batch]
) -> Iterator[tuple[Batch, np.ndarray, np.ndarray]]:
    """Each window, with the float model's logits and the written one's."""
    simulated = [window for window in windows if server is None or texts.images_of(window)]
    if simulated and written is None:
        raise CalibrantError("A finished file of this family is measured on text alone. Give data without images.")
    exact = _Version(model, "the float model", model.files.read).logits(windows)
    rounded = (
        _Version(model, "the written model", written.read, written.input_roundings).logits(simulated)
        if written
        else iter(())
    )
    for window, want in track(zip(windows, exact, strict=True), "Verifying: logits", len(windows)):
        got = server.logits(texts.tokens_of(window)) if server and not texts.images_of(window) else next(rounded)
        # Either may have rows that no token uses.
        vocabulary = min(want.shape[-1], got.shape[-1])
        yield window, want[..., :vocabulary], got[..., :vocabulary]


def _doubts(written: WrittenModel, server: Server | None) -> Iterator[Finding]:
    """What the figures do not show."""
    lead = "the figures may not hold for other text" if server else "the figures are those of the file's weights alone"
    for difference in written.differences:
        yield Finding(Verdict.UNMEASURED, f"{lead}, and {difference}", "Make it again from this checkpoint.")
    if written.unread and not server:
        cause = f"the simulation cannot include the rounding of {written.unread}"
        yield Finding(Verdict.UNMEASURED, cause, "Install its runtime, and verify again with calibrant compare.")


def _advance(decoder_layer: DecoderLayer, batch: tuple[State, BatchContext]) -> tuple[State, BatchContext]:
    state, context = batch
    return decoder_layer.run(state, context), context


def _meter(name: str, vocabulary: int) -> AccuracyMeter:
    return AccuracyMeter(Criteria(LanguageModelling((name,)), [rule_for_logits(name, vocabulary)]))
