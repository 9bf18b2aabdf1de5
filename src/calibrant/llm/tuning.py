"""`--effort high`: tunes a gain for each row of the rounded matrices, on the whole model's KL divergence from float.

The solver sees one layer at a time. Here the codes stay as it left them, and Adam goes once through text that is mostly
new, as in DWQ (mlx-lm). A row's gain goes into its scales, so the format and the size stay the same.
"""

from __future__ import annotations

import math
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16

from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.device import to_host
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.streamed import Changes, streamed
from calibrant.llm.container import Container, MatrixRole, Slot
from calibrant.llm.request import TypeRequest
from calibrant.llm.work import WorkFolder
from calibrant.support.progress import track

PASSAGES_AT_ONCE = 2  # in one step
_LIKELIEST_TOKENS = 256  # whose float probabilities are kept; all others count as one
_HELD_BACK_SHARE = 1 / 16  # of the steps' text, which decides whether the gains are kept
_RATE = 0.005  # times the root of the KL divergence, which grows as the errors that the gains are to offset
_LARGEST_RATE = 0.02
_WARM_UP_STEPS = 5
_MOMENTUM = 0.9
_USUAL_GRADIENT = 2  # times the median row's, up to which a row takes whole steps
_TINY = 1e-7  # a probability that float32 still tells from 0, when it is what others leave of 1


class Tuned(NamedTuple):
    """The KL divergence on the held-back text."""

    before: float
    after: float

    @property
    def is_better(self) -> bool:
        return self.after < self.before

    def __str__(self) -> str:
        if not self.is_better:
            return "Tuning did not lower the KL divergence, so the scales are those of --effort normal."
        return f"Tuning lowered the KL divergence by {1 - self.after / self.before:.0%}, on text that it held back."


def check_tunable(requests: Sequence[TypeRequest]) -> None:
    if not any(_takes_gains(slot, name) for each in requests for slot in each.slots for name in each.types):
        raise CalibrantError(
            "--effort high tunes the scales of the decoder layers' weights, and these types have none that are fine "
            "enough. Leave it out, or choose other --weights."
        )


def tune(
    model: CheckpointModel, container: Container, types: Mapping[str, str], passages: np.ndarray, work: WorkFolder
) -> Tuned:
    """Keeps the gains in the work folder's shards, if they help. `passages` has one row of tokens for each."""
    batches = np.array_split(passages, math.ceil(len(passages) / PASSAGES_AT_ONCE))
    with streamed(model) as module:
        lessons = [
            _Lesson.of(module, model.device.copy(batch))
            for batch in track(batches, "Tuning: the float model", len(batches))
        ]
    held_back_count = math.ceil(_HELD_BACK_SHARE * len(lessons))
    held_back, taught = lessons[:held_back_count], lessons[held_back_count:]
    gains = {
        name: torch.ones(slot.shape[0], device=model.device.place).requires_grad_()
        for name, slot in container.slots.items()
        if _takes_gains(slot, types[name])
    }
    with _rounded_module(model, container, gains, work) as module:
        before = statistics.fmean(float(lesson.divergence(module)) for lesson in held_back)
        if gains and before > 0:
            _descend(module, list(gains.values()), taught, min(_RATE * math.sqrt(before), _LARGEST_RATE))
        tuned = Tuned(before, statistics.fmean(float(lesson.divergence(module)) for lesson in held_back))
    for name, gain in gains.items():
        work.shards.put_row_gains(name, to_host(gain.detach()) if tuned.is_better else np.ones(len(gain)))
    return tuned


def _takes_gains(slot: Slot, type_name: str) -> bool:
    """A table's rows are tokens, most of which the text lacks."""
    return slot.role in (MatrixRole.LINEAR, MatrixRole.EXPERT) and slot.options[type_name].has_fine_scales


@dataclass(frozen=True)
class _Lesson:
    """Some passages, and what the float model predicts at each place."""

    tokens: torch.Tensor
    likeliest: torch.Tensor
    log_probabilities: torch.Tensor

    @classmethod
    def of(cls, module: Any, tokens: torch.Tensor) -> _Lesson:
        predicted = _log_probabilities(module, tokens)
        kept = predicted.topk(min(_LIKELIEST_TOKENS, predicted.shape[-1]), sorted=False)
        return cls(tokens, kept.indices, kept.values)

    def divergence(self, module: Any) -> torch.Tensor:
        wanted = _with_the_rest(self.log_probabilities)
        got = _with_the_rest(_log_probabilities(module, self.tokens).gather(-1, self.likeliest))
        return (wanted.exp() * (wanted - got)).sum(dim=-1).mean()


def _log_probabilities(module: Any, tokens: torch.Tensor) -> torch.Tensor:
    return module(input_ids=tokens, use_cache=False, return_dict=True).logits.log_softmax(dim=-1)


def _with_the_rest(log_probabilities: torch.Tensor) -> torch.Tensor:
    rest = 1 - log_probabilities.exp().sum(dim=-1, keepdim=True)
    return torch.cat([log_probabilities, rest.clamp(min=_TINY).log()], dim=-1)


@torch.enable_grad()
def _descend(module: Any, gains: Sequence[torch.Tensor], lessons: Sequence[_Lesson], rate: float) -> None:
    """Adam, except that a row with unusually large gradients takes smaller steps, as under Newton's method.

    Some rows make values that are a thousand times the rest, and a step of the usual size in those undoes all others.
    """
    sizes = [len(gain) for gain in gains]
    mean, square = gains[0].new_zeros(2, sum(sizes))
    for step, lesson in enumerate(track(lessons, "Tuning the scales", len(lessons)), 1):
        gradient = torch.cat(torch.autograd.grad(lesson.divergence(module), gains, materialize_grads=True))
        mean = mean.lerp(gradient, max(1 / step, 1 - _MOMENTUM))
        square = square.lerp(gradient**2, 1 / step)
        size = square.sqrt().clamp(min=torch.finfo(square.dtype).tiny)
        caution = (_USUAL_GRADIENT * size[square > 0].median() / size).clamp(max=1)
        schedule = min(step / _WARM_UP_STEPS, 1 - (step - 1) / len(lessons))
        for gain, change in zip(gains, (rate * schedule * caution * mean / size).split(sizes), strict=True):
            gain.detach().sub_(change)


@contextmanager
def _rounded_module(
    model: CheckpointModel, container: Container, gains: Mapping[str, torch.Tensor], work: WorkFolder
) -> Iterator[Any]:
    """Unpacking takes longer than a step, so the rounded matrices wait in files, as bfloat16."""
    rounded = work.shards.types()
    in_layers = [name for anatomy in model.anatomies[:-1] for name in model.weights_in(anatomy) if name in rounded]

    def read(name: str) -> np.ndarray:
        return container.restore(work.shards, name) if name in rounded else model.files.read(name)

    work.scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work.scratch, ignore_cleanup_errors=True) as folder:
        matrices = {}
        for number, name in enumerate(track(in_layers, "Tuning: unpacking", len(in_layers))):
            file = Path(folder, str(number))
            read(name).astype(bfloat16).tofile(file)
            matrices[name] = partial(np.memmap, file, bfloat16, "c", shape=container.slots[name].shape)
        with streamed(model, Changes(read, matrices, gains)) as module:
            yield module
