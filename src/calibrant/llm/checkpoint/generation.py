"""Lets the float model continue some prompts, in bounded memory."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.support.progress import broadcast

# More of either is faster: fewer decoder layers are read again for each token, and more texts share each reading.
_RESIDENT_BYTES = 1 << 30
_CACHE_BYTES = 1 << 30
_LIKELIEST_TOKENS = 50  # that each is drawn from; more give more varied text, and more nonsense
_STEP = "Generating text"


def continue_prompts(model: CheckpointModel, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[list[int]]:
    """Each prompt with the tokens that follow it. They are drawn with a fixed seed, and no end of text stops them."""
    model.check()
    length = max(map(len, prompts)) + new_tokens
    at_once = max(_CACHE_BYTES // (length * _cache_bytes_per_token(model)), 1)
    rounds = [prompts[start : start + at_once] for start in range(0, len(prompts), at_once)]
    progress = _Progress(total=len(rounds) * new_tokens)
    settings = transformers.GenerationConfig(
        do_sample=True, top_k=_LIKELIEST_TOKENS, max_new_tokens=new_tokens, pad_token_id=0, use_cache=True
    )
    texts = []
    with model.whole(_resident_bytes(model)) as module, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module.generation_config = settings
        for some in rounds:
            tokens, mask = _padded_on_the_left(some)
            generated = module.generate(tokens, attention_mask=mask, logits_processor=[progress])
            texts += [[*prompt, *row[tokens.shape[1] :].tolist()] for prompt, row in zip(some, generated, strict=True)]
            _return_freed_memory()
    return texts


def _return_freed_memory() -> None:
    """Keys and values were allocated between the weights, and glibc would keep the gigabytes of holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _Progress(transformers.LogitsProcessor):
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._done += 1
        broadcast(_STEP, self._done, self._total)
        return scores


def _padded_on_the_left(prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    return tokens.clamp(min=0), (tokens >= 0).long()


def _resident_bytes(model: CheckpointModel) -> int:
    """Zero for a large model, where the few layers that fit would add to the peak and save next to no reading."""
    all_layers = sum(
        parameter.nbytes for layer_module in model.decoder_layers.values() for parameter in layer_module.parameters()
    )
    return _RESIDENT_BYTES if all_layers <= 2 * _RESIDENT_BYTES else 0


def _cache_bytes_per_token(model: CheckpointModel) -> int:
    """Keys and values in float32, for all decoder layers."""
    config = model.module.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    width = model.module.get_input_embeddings().weight.shape[1]
    return int(2 * 4 * len(model.decoder_layers) * width * share)
