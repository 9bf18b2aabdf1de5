"""Generates as the libraries do: the encoder once, and then the decoder token by token, with its cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.seq2seq.stored import CACHE_SWITCH, GIVEN_STATES, INPUT_TOKENS, SCORES, STATES, Seq2Seq
from calibrant.data import Feed, InputSpec
from calibrant.errors import CalibrantError
from calibrant.evaluate.runnable import Run
from calibrant.hub import GraphRole

NO_TOKEN = -1  # stands after the end of a text
_PAST = "past_key_values."
_PRESENT = "present."
_OF_THE_ENCODER = ".encoder."  # in the name of a cache that only the first step fills
_STATES_MASK = "encoder_attention_mask"
_ROUNDING = 0.02  # of the largest logit: what another order of sums may change, even in float16


@dataclass(frozen=True, eq=False)
class Encoded:
    """A batch after the encoder."""

    states: np.ndarray
    mask: np.ndarray | None  # of the encoder's input
    origin: str  # names the batch in errors


@dataclass(frozen=True, eq=False)
class Generated:
    tokens: np.ndarray  # (texts, length), from the start token on, and NO_TOKEN after each text's end
    logits: Sequence[np.ndarray]  # (texts, vocabulary) for each of the first steps


class Generator:
    """A model that is loaded. Its methods may run on several threads.

    Args:
        seq2seq: The model.
        start: Loads one of its graphs into the runtime.
    """

    def __init__(self, seq2seq: Seq2Seq, start: Callable[[LoadedModel], Run]) -> None:
        self._seq2seq = seq2seq
        self._decoding = seq2seq.decoding
        self._runs = {role: start(graph) for role, graph in seq2seq.graphs.items()}
        self._specs = {role: graph.specs for role, graph in seq2seq.graphs.items()}
        self._has_cache = any(spec.name.startswith(_PAST) for spec in self._specs[seq2seq.later_steps])

    def encode(self, feed: Feed, origin: str) -> Encoded:
        return Encoded(self._runs[GraphRole.ENCODER](feed, origin)[STATES], feed.get("attention_mask"), origin)

    def generate(self, encoded: Encoded, kept_steps: int = 0) -> Generated:
        """The model's own texts, with the logits of the first `kept_steps`."""
        decoding = self._decoding
        tokens = np.full((len(encoded.states), 1), decoding.start)
        has_ended = np.zeros(len(tokens), bool)
        cache: Feed = {}
        kept = []
        for position in range(1, decoding.max_length):
            logits, cache = self._step(encoded, tokens, cache)
            if position == 1:
                self._check_vocabulary(logits.shape[1])
            if position <= kept_steps:
                kept.append(logits)
            chosen = np.where(has_ended, NO_TOKEN, decoding.choose(logits, position))
            tokens = np.column_stack([tokens, chosen])
            has_ended |= np.isin(chosen, decoding.ends)
            if has_ended.all():
                break
        return Generated(tokens, kept)

    def follow(self, encoded: Encoded, tokens: np.ndarray) -> list[np.ndarray]:
        """The logits of each step that leads to one of these tokens, whichever the model would have chosen."""
        cache: Feed = {}
        steps = []
        for position in range(1, tokens.shape[1]):
            logits, cache = self._step(encoded, tokens[:, :position], cache)
            steps.append(logits)
        return steps

    def checked_texts(self, encoded: Encoded) -> np.ndarray:
        """The tokens of the model's own texts, once it is clear that `all_steps_at_once` holds for them."""
        generated = self.generate(encoded, kept_steps=1)
        role = self._seq2seq.first_step
        alone = generated.logits[0]
        among_all = self._runs[role](self.all_steps_at_once(encoded, generated.tokens), encoded.origin)[SCORES][:, 0]
        if np.abs(among_all - alone).max() > _ROUNDING * np.abs(alone).max():
            raise CalibrantError(
                f"{self._seq2seq.graphs[role].name} lets a token see those after it, so it cannot be calibrated on "
                "whole texts. Export it again with `optimum-cli export onnx`, which keeps the causal mask."
            )
        return generated.tokens

    def all_steps_at_once(self, encoded: Encoded, tokens: np.ndarray) -> Feed:
        """The inputs on which the first step's graph computes what all the steps to these tokens did.

        The decoder is causal, so each token attends to just what its step found in the cache.
        """
        return self._feed(self._seq2seq.first_step, encoded, tokens[:, :-1], {})

    def _step(self, encoded: Encoded, tokens: np.ndarray, cache: Feed) -> tuple[np.ndarray, Feed]:
        """The logits for the token after these, and the cache for the next step."""
        role = self._seq2seq.later_steps if cache else self._seq2seq.first_step
        outputs = self._runs[role](self._feed(role, encoded, tokens, cache), encoded.origin)
        logits = np.array(outputs[SCORES][:, -1], np.float32)
        return logits, _next_cache(cache, outputs) if self._has_cache else {}

    def _feed(self, role: GraphRole, encoded: Encoded, tokens: np.ndarray, cache: Feed) -> Feed:
        """A cache holds all the tokens but the last."""
        texts, length = tokens.shape
        positions = np.arange(length - 1 if cache else 0, length)
        known = {
            INPUT_TOKENS: np.where(tokens == NO_TOKEN, self._decoding.padding, tokens)[:, positions],
            GIVEN_STATES: encoded.states,
            CACHE_SWITCH: np.array([bool(cache)]),
            "attention_mask": np.ones((texts, length)),
            "decoder_attention_mask": np.ones((texts, length)),
            "position_ids": np.tile(positions, (texts, 1)),
            "cache_position": positions,
            **cache,
        }
        feed = {}
        for spec in self._specs[role]:
            if spec.name in known:
                array = known[spec.name]
            elif spec.name == _STATES_MASK:
                array = self._states_mask(encoded)
            elif spec.name.startswith(_PAST) and not cache:
                array = _unused_cache(spec, texts)
            else:
                raise CalibrantError(
                    f"{self._seq2seq.graphs[role].name} has the input {spec.name!r}, which generating gives no value "
                    "for. Quantize that file alone, with data that holds all its inputs."
                )
            feed[spec.name] = np.asarray(array, spec.dtype, order="C")
        return feed

    def _states_mask(self, encoded: Encoded) -> np.ndarray:
        shape = encoded.states.shape[:2]
        if encoded.mask is None or encoded.mask.all():
            return np.ones(shape)
        if encoded.mask.shape != shape:
            raise CalibrantError(
                f"{encoded.origin} is padded, and the encoder of {self._seq2seq.name} changes its length, so the "
                "decoder cannot be told where the padding is. Give one sample in each batch."
            )
        return encoded.mask

    def _check_vocabulary(self, size: int) -> None:
        if self._decoding.highest_token >= size:
            raise CalibrantError(
                f"The configs of {self._seq2seq.name} name the token {self._decoding.highest_token}, and its decoder "
                f"has only {size}. Check that they belong together."
            )


def _unused_cache(spec: InputSpec, texts: int) -> np.ndarray:
    """A merged decoder wants its caches in the first step too, and does not read them."""
    sizes = [spec.fixed(axis) or 0 for axis in range(1, len(spec.shape or ()))]
    return np.zeros([spec.fixed(0) or texts, *sizes])


def _next_cache(cache: Feed, outputs: Mapping[str, Any]) -> Feed:
    """For the caches that only the first step fills, a merged decoder gives stand-ins afterwards."""
    filled = dict(cache)
    for name, array in outputs.items():
        if name.startswith(_PRESENT) and not (cache and _OF_THE_ENCODER in name):
            filled[_PAST + name.removeprefix(_PRESENT)] = array
    return filled
