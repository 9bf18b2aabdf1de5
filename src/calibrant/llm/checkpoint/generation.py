"""Lets the float model continue some prompts, all side by side, in bounded memory.

Each new token takes one pass over the checkpoint, however many prompts there are. A pass multiplies by each matrix as
it is stored, straight from the mapped file. Keys and values beyond a budget wait in mapped files too.
"""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from calibrant.backends.torch.dispatch import forwards_replaced, tensors_in
from calibrant.backends.torch.nested import map_leaves
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.device import to_host
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.stacks import stacks_of
from calibrant.support.progress import broadcast

CACHE_BYTES = 1 << 30  # of keys and values in the host's memory; the rest wait in files
_LIKELIEST_TOKENS = 50  # that each is drawn from; more give more varied text, and more nonsense
_STEP = "Generating text"


def continue_prompts(model: CheckpointModel, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[list[int]]:
    """Each prompt with the tokens that follow it. They are drawn with a fixed seed, and no end of text stops them."""
    tokens, mask = (each.to(model.device.place) for each in _padded_on_the_left(prompts))
    with _streamed(model) as module, _parking_the_cache(model):
        module.generation_config = transformers.GenerationConfig(
            do_sample=False, max_new_tokens=new_tokens, pad_token_id=0, use_cache=True
        )
        generated = module.generate(tokens, attention_mask=mask, logits_processor=[_Sampler(model, new_tokens)])
    return [
        [*prompt, *row] for prompt, row in zip(prompts, to_host(generated[:, tokens.shape[1] :]).tolist(), strict=True)
    ]


@contextmanager
def _streamed(model: CheckpointModel) -> Iterator[Any]:
    """The whole module, whose decoder layers hold none of their matrices."""
    linear = {f"{name}.weight" for each in model.anatomies[:-1] for group in each.groups for name in group}
    mixtures = [name for each in model.anatomies for name in each.experts]
    stacks = {f"{name}.{stack}" for name in mixtures for stack in stacks_of(model.experts[name].module)}
    head = model.weights_in(model.anatomies[-1])

    def multiply(name: str, rows: torch.Tensor) -> torch.Tensor:
        return model.device.rough_linear(rows, model.loaded_matrix(name) if name in head else model.stored_matrix(name))

    with model.whole(left_out=linear | stacks) as module, model.multiplying(model.anatomies, multiply):
        yield module


@contextmanager
def _parking_the_cache(model: CheckpointModel) -> Iterator[None]:
    """A decoder layer's keys and values are on the device only while it runs."""
    share = CACHE_BYTES // len(model.decoder_layers)

    def run(numbers: set[int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caches = [each for each in (*args, *kwargs.values()) if isinstance(each, transformers.Cache)]

        def own_entries() -> list[dict[str, Any]]:
            return [vars(each) for cache in caches for number, each in enumerate(cache.layers) if number in numbers]

        for entry in own_entries():
            _move(entry, lambda tensor: tensor.to(model.device.place))
        result = forward(*args, **kwargs)
        for entry in own_entries():
            fits = sum(tensor.nbytes for tensor in tensors_in(entry)) <= share
            _move(entry, torch.Tensor.cpu if fits else partial(_mapped, folder=Path(folder)))
        return result

    forwards = {part: partial(run, _cache_numbers(part), part.forward) for part in model.decoder_layers.values()}
    with (
        tempfile.TemporaryDirectory(prefix="calibrant-", ignore_cleanup_errors=True) as folder,
        forwards_replaced(forwards),
    ):
        yield


def _cache_numbers(decoder_layer: nn.Module) -> set[int]:
    """Which entries of the cache are a decoder layer's."""
    return {number for part in decoder_layer.modules() if isinstance(number := getattr(part, "layer_idx", None), int)}


def _move(entry: dict[str, Any], move: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def moved(_: str, leaf: Any) -> Any:
        return move(leaf) if isinstance(leaf, torch.Tensor) and leaf.ndim > 1 and leaf.numel() else leaf

    entry.update(map_leaves(moved, entry))


def _mapped(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """The same values, which take memory only once they are read again."""
    path = folder / uuid.uuid4().hex
    try:
        to_host(tensor).tofile(path)
    except OSError as error:
        raise CalibrantError(
            f"Cannot write keys and values to {folder.parent}: {error}. Free some space, or set TMPDIR."
        ) from error
    mapped = torch.from_file(str(path), shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    with suppress(PermissionError):  # Windows removes it with the folder
        path.unlink()
    return mapped


class _Sampler(transformers.LogitsProcessor):
    """Draws each next token, with random numbers that are the same on every device, and leaves it the only choice."""

    def __init__(self, model: CheckpointModel, steps: int) -> None:
        self._model_name = model.files.name
        self._random = np.random.default_rng(0)
        self._steps = steps
        self._done = 0

    def __call__(self, input_ids: Any, scores: torch.Tensor) -> torch.Tensor:
        if scores.isnan().any():
            raise CalibrantError(f"{self._model_name} gives NaN as it generates text. Check that it is not damaged.")
        likeliest, tokens = scores.topk(min(_LIKELIEST_TOKENS, scores.shape[1]))
        noise = torch.from_numpy(self._random.gumbel(size=likeliest.shape).astype(np.float32)).to(scores.device)
        drawn = tokens.gather(1, (likeliest + noise).argmax(dim=1, keepdim=True))
        self._done += 1
        broadcast(_STEP, self._done, self._steps)
        return torch.zeros_like(scores).scatter_(1, drawn, 1.0)


def _padded_on_the_left(prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    return tokens.clamp(min=0), (tokens >= 0).long()
