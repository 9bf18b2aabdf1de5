"""The task that a model's config implies, where its graph alone would leave doubt."""

from collections.abc import Sequence
from typing import Any

from calibrant.hub.folder import Layout, ModelFolder

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_RERANKER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


def task_of(folder: ModelFolder, logits: Sequence[int | None] | None, reads_pairs: bool) -> str | None:
    """The task's name; None to recognise it from the outputs.

    The config names the head that was trained, and an export may have left it off. So the graph has to agree.

    Args:
        folder: A model of one graph.
        logits: The shape of its output "logits", with None for a free size; None if it has no such output.
        reads_pairs: Whether each sample is a pair of texts.
    """
    if logits is None:
        return "embedding" if folder.pools_tokens else None
    head = folder.head
    scores_each_token = len(logits) == 3 and logits[1] != 1
    if scores_each_token and (folder.layout is Layout.GENAI or head.endswith(_CAUSAL)):
        return "language-modelling"
    if scores_each_token and head.endswith("ForTokenClassification"):
        return "token-classification"
    if len(logits) == 2 and head.endswith(_CLASSIFIERS):
        return _classifier_task(folder.config, logits[1], reads_pairs)
    return None


def _classifier_task(config: dict[str, Any], outputs: int | None, reads_pairs: bool) -> str | None:
    """transformers uses one head for classes, for numbers and for a reranker's score."""
    if outputs == 1 and (reads_pairs or any(key in config for key in _RERANKER_KEYS)):
        return "ranking"
    if outputs == 1 and config.get("problem_type") == "regression":
        return "regression"
    return None
