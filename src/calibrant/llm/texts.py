"""Decides once which tokens calibrate and which are reported on. Each batch here is one window of shape (1, length)."""

from __future__ import annotations

import inspect
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from calibrant.core.stats import BatchRecord
from calibrant.data import Batch, Data, Feed, InputSpec, Sample, batches, complete_data
from calibrant.data.drawing import draw
from calibrant.data.model_config import read_model_config
from calibrant.data.pictures import has_images, illustrated_chats
from calibrant.data.split import Splitter, skimmed_batches
from calibrant.data.tokenizer import Tokenizer
from calibrant.errors import CalibrantError, warn
from calibrant.evaluate.verdict import SampleRole
from calibrant.flow.walk import rows_to_walk
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.vision import Images
from calibrant.llm.illustrations import ChatProcessor
from calibrant.llm.prompts import can_generate, generated_windows

TOKENS = "input_ids"
SPECS = (InputSpec(TOKENS, np.dtype(np.int64), ("batch", "tokens")),)

WINDOW = 512  # tokens, of text that does not come from the user
# Generated tokens for each of the user's. More keep other kinds of text closer, at the cost of time and of their kind.
_GENERATED_SHARE = 0.25
_HELD_OUT_TOKENS = 4096  # of generated text
_CODE_TOKENS = 2048
_GENERATED = (Sample("generated text"),)  # the samples of such a window
_CODE = (Sample("Python code"),)
_FEWEST_TOKENS = 2048  # of calibration text; with fewer, the model generates the rest


@dataclass(frozen=True)
class Texts:
    calibration: Sequence[Batch]
    held_out: Sequence[Batch] = ()


def tokens_of(window: Batch) -> np.ndarray:
    return window.feed[TOKENS]


def images_of(window: Batch) -> Images:
    return {name: array for name, array in window.feed.items() if name != TOKENS}


def is_code(window: Batch) -> bool:
    return window.samples == _CODE


def first_reported(window: Batch, model: CheckpointModel) -> int:
    """What a model predicts within an image means nothing, so the places that count follow the last one."""
    if not images_of(window):
        return 0
    return int(np.flatnonzero(tokens_of(window)[0] == model.module.config.image_token_id)[-1]) + 1


def reported_part(window: Batch, model: CheckpointModel) -> Batch:
    return replace(window, feed={TOKENS: tokens_of(window)[:, first_reported(window, model) :]})


def token_count(windows: Iterable[Batch]) -> int:
    return sum(tokens_of(window).size for window in windows)


def first_tokens(windows: Iterable[Batch], count: int) -> list[Batch]:
    """The fewest windows that hold this many tokens. No more are read."""
    taken = []
    for window in windows:
        taken.append(window)
        count -= tokens_of(window).size
        if count <= 0:
            break
    return taken


def completed(data: Data | None, model: CheckpointModel) -> Data | None:
    """With the checkpoint's tokenizer and configs."""
    if data is not None and data.labels is not None:
        raise CalibrantError("A language model's text is its own label. Leave out --labels.")
    return None if data is None else complete_data(data, model.files.folder.path)


def windows_of(data: Data, model: CheckpointModel) -> Iterator[Batch]:
    """All of the data."""
    return _windows(_illustrated(data, model) if _sees(data, model) else batches(data, SPECS), model)


def _sees(data: Data, model: CheckpointModel) -> bool:
    return model.files.takes_images and has_images(data)


def _illustrated(data: Data, model: CheckpointModel, wanted: Callable[[int], bool] | None = None) -> Iterator[Batch]:
    """A batch for each chat. Images take long to prepare, so only those at the `wanted` positions are."""
    processor = ChatProcessor(model.files.folder.path)
    chats = draw(illustrated_chats(data), data.max_batches) if data.max_batches else illustrated_chats(data)
    for position, chat in enumerate(chats):
        if wanted is None or wanted(position):
            yield Batch(BatchRecord(position, 0, 1, chat.origin), processor.inputs(chat), (Sample(chat.origin),))


def _windows(stream: Iterable[Batch], model: CheckpointModel) -> Iterator[Batch]:
    """Batches are cut into their rows, since logits take much memory."""
    positions = read_model_config(model.files.folder.path).max_positions
    count = 0
    for batch in stream:
        tokens = tokens_of(batch)
        origin = batch.record.origin
        if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= model.vocabulary_size:
            raise CalibrantError(
                f"{origin} has tokens outside the {model.vocabulary_size} that {model.files.name} knows. "
                "Use the model's own tokenizer."
            )
        if positions and tokens.shape[1] > positions:
            raise CalibrantError(f"{origin} has more tokens than the model's {positions} positions. Give --max-length.")
        for row in range(batch.record.samples):
            count = max(count, batch.record.position)
            yield _window(count, {**batch.feed, TOKENS: tokens[row : row + 1]}, origin, batch.samples[row : row + 1])
            count += 1


def given_texts(model: CheckpointModel, data: Data | None, hold_out: bool) -> Texts:
    """Split the user's text, drawing from all of it. With `max_batches`, all that is not held out calibrates."""
    if data is None:
        return Texts(())
    needed = math.inf if data.max_batches else _tokens_to_walk(model)
    # However short the text, some is held out: rounding is fitted so closely that its own text says little.
    splitter = Splitter(hold_out=hold_out, walk_share=lambda window: tokens_of(window).size / needed, fewest=1)
    stream = _illustrated(data, model, splitter.must_see) if _sees(data, model) else skimmed_batches(data, SPECS)
    splitter.skim(_windows(stream, model))
    calibration = splitter.split().walking
    if token_count(calibration) < _FEWEST_TOKENS and not can_generate(model):
        warn(
            f"{data} gives only {token_count(calibration)} tokens to calibrate on. Give {_tokens_to_walk(model):,} or "
            "more."
        )
    return Texts(calibration, splitter.split().held_out)


def check_text_can_be_had(model: CheckpointModel, data: Data | None) -> None:
    if data is None and not can_generate(model):
        raise CalibrantError(f"{model.files.name} has no tokenizer to generate text with. Add one, or give --data.")


def tokens_to_generate(model: CheckpointModel, given: Texts) -> int:
    """How many tokens to generate, beside the user's text or in its place."""
    if _is_too_short(given):
        return _tokens_to_walk(model) - token_count(given.calibration)
    return int(_GENERATED_SHARE * token_count(given.calibration))


def _is_too_short(given: Texts) -> bool:
    """Rounding that is fitted to so little text does worse on all other."""
    return token_count(given.calibration) < _FEWEST_TOKENS


def generate(model: CheckpointModel, count: int, hold_out: bool) -> list[np.ndarray]:
    """Windows with about this many tokens, and more if some are to be held out."""
    count += _HELD_OUT_TOKENS if hold_out else 0
    if not count or not can_generate(model):
        return []
    return generated_windows(model, count, _window_length(model))


def with_generated(given: Texts, generated: Sequence[np.ndarray], hold_out: bool) -> Texts:
    first = max((window.record.position + 1 for window in given.calibration), default=0)
    windows = [
        _window(first + index, {TOKENS: tokens}, "generated text", _GENERATED) for index, tokens in enumerate(generated)
    ]
    if not hold_out:
        return replace(given, calibration=[*given.calibration, *windows])
    held_out = first_tokens(reversed(windows[1:]), _HELD_OUT_TOKENS)
    return Texts([*given.calibration, *windows[: len(windows) - len(held_out)]], [*held_out, *given.held_out])


def tokens_to_verify(given: Texts) -> int:
    """About how many tokens are reported on, the code included."""
    text = token_count(given.held_out) or _HELD_OUT_TOKENS
    return text + min(_CODE_TOKENS, text)


def kinds_of(windows: Sequence[Batch]) -> list[list[int]]:
    """The numbers of the user's windows with and without images, and of the generated ones, where there are any."""
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for index, window in enumerate(windows):
        kinds.setdefault((window.samples == _GENERATED, bool(images_of(window))), []).append(index)
    return list(kinds.values())


def describe(given: Texts, texts: Texts) -> str:
    """Where the calibration tokens came from."""
    from_data = token_count(given.calibration)
    generated = token_count(texts.calibration) - from_data
    illustrated = sum(bool(images_of(window)) for window in given.calibration)
    with_images = f" ({illustrated} samples with images)" if illustrated else ""
    of_data = f"{from_data:,} tokens of the data{with_images}"
    return f"Calibrated on {of_data}, and {generated:,} that the float model generated."


def to_report_on(texts: Texts) -> tuple[Sequence[Batch], SampleRole, bool]:
    """The windows, what they were to the model, and whether most of them were calibrated on."""
    windows = texts.held_out or first_tokens(texts.calibration, _HELD_OUT_TOKENS)
    calibrated = {window.record.digest for window in texts.calibration}
    seen = sum(window.record.digest in calibrated for window in windows)
    return windows, SampleRole.CALIBRATION if seen else SampleRole.HELD_OUT, seen > len(windows) / 2


def code_windows(model: CheckpointModel, most_tokens: int) -> list[Batch]:
    """The second kind of text: Python code, from the standard library. Nothing is ever calibrated on it."""
    if not can_generate(model):
        return []
    tokenizer = Tokenizer(model.files.folder.path)
    opening = tokenizer.encode("").ids  # the token that begins a text, where the model has one
    code = tokenizer.bare_ids(inspect.getsource(textwrap))[: min(_CODE_TOKENS, most_tokens)]
    length = _window_length(model) - len(opening)
    pieces = [opening + code[start : start + length] for start in range(0, len(code), length)]
    return [
        _window(index, {TOKENS: np.array([piece], np.int64)}, "Python code", _CODE)
        for index, piece in enumerate(pieces)
    ]


def _tokens_to_walk(model: CheckpointModel) -> int:
    in_decoder = tuple(f"{name}." for name in model.decoder_layers)
    layers = (layer for layer in model.layer_of.values() if layer.name.startswith(in_decoder))
    return rows_to_walk(max((layer.columns for layer in layers), default=0))


def _window_length(model: CheckpointModel) -> int:
    return min(WINDOW, read_model_config(model.files.folder.path).max_positions or WINDOW)


def _window(position: int, feed: Feed, origin: str, samples: Sequence[Sample]) -> Batch:
    digest = xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in feed.values()))
    return Batch(BatchRecord(position, digest, 1, origin), feed, tuple(samples) or (Sample(origin),))
