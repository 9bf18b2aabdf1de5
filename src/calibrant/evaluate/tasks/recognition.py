"""Chooses a model's task. To add one, write its file and list its finder here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.data import Feed, Sample
from calibrant.errors import CalibrantError, choose
from calibrant.evaluate.tasks import (
    classification,
    detection,
    embedding,
    generation,
    language,
    ranking,
    regression,
    retrieval,
    segmentation,
    speech,
    tokens,
    transcription,
)
from calibrant.evaluate.tasks.generic import Generic
from calibrant.evaluate.tasks.signature import Signature, signature_of
from calibrant.evaluate.tasks.task import Task

Finder = Callable[[Signature, bool], Task | None]
"""Gives the task if the model has it. The flag says that the user named it, so shapes that fit are evidence enough."""

_GENERATES = "the folder of an encoder and its decoder"

# The first that fits is taken, so the more particular ones come first. Each has what it needs, for a refusal.
_FINDERS: dict[str, tuple[Finder, str]] = {
    "transcription": (transcription.find, _GENERATES),
    "generation": (generation.find, _GENERATES),
    "retrieval": (retrieval.find, "pairs of texts and a vector for each text, or image_embeds and text_embeds"),
    "detection": (detection.find, "boxes with scores"),
    "speech": (speech.find, "a waveform of at least 2,048 values for each sample"),
    "language-modelling": (language.find, "input_ids, and scores of shape (batch, tokens, vocabulary)"),
    "ranking": (ranking.find, "one score for each sample, scores for its items, or the items' indices"),
    "token-classification": (tokens.find, "scores of shape (batch, tokens, classes)"),
    "segmentation": (segmentation.find, "scores of shape (batch, classes, height, width), or a map of classes"),
    "classification": (classification.find, "scores of shape (batch, classes), or a class for each sample"),
    "embedding": (embedding.find, "a vector for each sample or token"),
    "regression": (regression.find, "a few numbers for each sample"),
    "generic": (lambda signature, named: Generic(), "nothing"),
}
TASK_NAMES = tuple(_FINDERS)
_SPELLINGS = {"embeddings": "embedding", "language-modeling": "language-modelling"}


def task_name(given: str) -> str:
    """The task that the user means. Raises if there is none of that name."""
    spelt = str(given).strip().lower().replace("_", "-").replace(" ", "-")
    return choose("task", _SPELLINGS.get(spelt, spelt), TASK_NAMES)


def recognise(
    network: Network,
    metadata: Mapping[str, str],
    outputs: Mapping[str, Any],
    feed: Feed,
    task: str | None = None,
    samples: Sequence[Sample] = (),
    inner: Mapping[str, np.ndarray] | None = None,
) -> Task:
    """The model's task, or the generic one where the evidence is not clear. Nothing is run.

    Args:
        network: The float model.
        metadata: What its exporter noted, such as the names of its classes.
        outputs: What it gives for one batch.
        feed: That batch's inputs.
        task: The name that the user gave. It is refused if the outputs do not fit it.
        samples: That batch's samples. Their labels tell a classifier from a regressor.
        inner: Other tensors of that run, which show the branches that are joined into an output.
    """
    signature = signature_of(network, metadata, outputs, feed, samples, inner or {})
    if task is None:
        candidates = (find(signature, False) for find, _ in _FINDERS.values())
        return next(candidate for candidate in candidates if candidate is not None)

    name = task_name(task)
    if name == "embedding" and signature.has_queries:
        name = "retrieval"
    find, needed = _FINDERS[name]
    found = find(signature, False) or find(signature, True)
    if found is None:
        shapes = ", ".join(f"{output.name!r} {output.example.shape}" for output in signature.outputs)
        raise CalibrantError(
            f"The task {name} does not fit this model: it needs {needed}, and the outputs are {shapes or 'no arrays'}. "
            "Leave the task out, or give 'generic'."
        )
    return found
