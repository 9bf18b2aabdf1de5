"""Makes one vector of a text's token states, in each of the ways that sentence-transformers has."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError

METADATA_KEY = "calibrant.pooling"  # holds the config of a model's pooling module


def _total(states: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.where(weights[:, :, None] > 0, states * weights[:, :, None], 0).sum(axis=1)


def _mean(states: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _total(states, weights) / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)


def _at(states: np.ndarray, places: np.ndarray) -> np.ndarray:
    return states[np.arange(len(states)), places]


# By name: the flag of older configs, and the function of states and mask. Several modes are joined in this order.
_MODES: dict[str, tuple[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "cls": ("cls_token", lambda states, mask: _at(states, mask.argmax(axis=1))),
    "max": ("max_tokens", lambda states, mask: np.where(mask[:, :, None] > 0, states, -np.inf).max(axis=1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda states, mask: _mean(states, mask) * np.sqrt(mask.sum(axis=1, keepdims=True)),
    ),
    "weightedmean": (
        "weightedmean_tokens",
        lambda states, mask: _mean(states, mask * np.arange(1, mask.shape[1] + 1, dtype=np.float32)),
    ),
    "lasttoken": ("lasttoken", lambda states, mask: _at(states, mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1))),
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    includes_prefix: bool = True

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Pooling:
        named = config.get("pooling_mode")
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        modes = tuple(map(str, named if isinstance(named, list) else [named])) if named else tuple(flagged or ["mean"])
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise CalibrantError(f"The model pools its tokens by {unknown[0]!r}, which is none of {', '.join(_MODES)}.")
        return cls(modes, config.get("include_prompt") is not False)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Pooling:
        return cls.of(json.loads(metadata.get(METADATA_KEY, "{}")))

    def as_metadata(self) -> str:
        return json.dumps({"pooling_mode": self.modes, "include_prompt": self.includes_prefix})

    def pooled(self, states: np.ndarray, is_real: np.ndarray, prefix_tokens: np.ndarray) -> np.ndarray:
        """`states` is (texts, tokens, width), and `is_real` is False for padding."""
        if not self.includes_prefix:
            is_real = is_real & (is_real.cumsum(axis=1) > prefix_tokens[:, None])
        mask = is_real.astype(np.float32)
        return np.hstack([_MODES[mode][1](states, mask) for mode in self.modes])
