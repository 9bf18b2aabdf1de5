"""`Data`: a source of samples, with the options for reading it."""

from __future__ import annotations

import os
from collections.abc import Sequence, Set, Sized
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike

CLASS_FOLDERS = "folders"
IMAGENET_NAME = "imagenet"  # as a preprocessor: a centre crop, and ImageNet's normalization
_LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".npy")


@dataclass(frozen=True)
class Data:
    """A source of samples, with the options for reading it. Text needs `tokenizer`; images need their preprocessing.

    Args:
        source: A file, a folder, one array or a dict of them, or an iterable of batches, texts or paths.
        batch_size: Cut or join the data into batches of this many samples.
        max_batches: Use only this many batches, drawn from all of the data. A generator gives its first ones.
        labels: The right answers, for the task's metric. One of: a table or COCO file that names the data's files; the
            name of a column or key in the data; "folders", for one subfolder a class; a sequence, .npy file or text
            file with one label a sample; a mapping from file name to label. By default, those that the data carries.
        tokenizer: For text: a tokenizer.json, its folder, a Hugging Face model name, or a tokenizer object.
        text_column: The column or key that holds the text, or two of them for a pair of texts, as in "A,B".
        text_prefix: Put before each text, such as "query: "; or two, one for each text of a pair. By default
            sentence-transformers' prompts, if the model has some. "" is none.
        max_length: The most tokens in a text, or the tokens in each window of a decoder. By default up to 512.
        preprocessor: For images and audio: a preprocessor_config.json, its folder, or a Hugging Face model name.
            "imagenet" is a centre crop and ImageNet's normalization.
        mean: Subtracted from pixels scaled to 0-1; one number, or one for each channel.
        std: Divides the pixels after that; one number, or one for each channel.
        image_size: One side of a square, or (height, width), where the model leaves the size open.
        bgr: Give the model the blue channel first.
        sample_rate: For audio: the samples a second that the model takes, where neither it nor a config says so.
        frame_length: For audio, and a model with a state: the samples in each call, where the model leaves that open.
        hop_length: The samples from the start of one such frame to that of the next.
        model_folder: The folder of the model's configs, which say how to prepare images and audio and how to fill in a
            cache. Where the model is given as a folder or by name, this and the tokenizer come from it.
    """

    source: Any
    _: KW_ONLY
    batch_size: int | None = None
    max_batches: int | None = None
    labels: Any = None
    tokenizer: Any = None
    text_column: str | None = None
    text_prefix: str | Sequence[str] | None = None
    max_length: int | None = None
    preprocessor: PathLike | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    image_size: int | Sequence[int] | None = None
    bgr: bool = False
    sample_rate: int | None = None
    frame_length: int | None = None
    hop_length: int | None = None
    model_folder: Path | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_batches", "max_length", "sample_rate", "frame_length", "hop_length"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise CalibrantError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if self.model_folder is not None:
            if not Path(self.model_folder).is_dir():
                raise CalibrantError(f"model_folder must be a folder, which {self.model_folder} is not.")
            object.__setattr__(self, "model_folder", Path(self.model_folder))
        if not isinstance(self.text_column, str | None):
            raise CalibrantError(f'text_column is a name, or two as in "A,B", not {self.text_column!r}.')
        if not isinstance(self.text_prefix, str | None) and not _are_one_or_two_texts(self.text_prefix):
            raise CalibrantError(f"text_prefix is a text, or one for each column of a pair, not {self.text_prefix!r}.")
        if isinstance(self.labels, Set) or not isinstance(self.labels, Sized | os.PathLike | None):
            raise CalibrantError(
                f"labels must be a file, a column's name, a sequence or a mapping, not {type(self.labels).__name__}."
            )

    @classmethod
    def of(cls, data: Any, batch_size: int | None = None) -> Data:
        """`data` as a `Data`, wrapped if it is not one yet.

        Args:
            data: A `Data`, or anything that can be its source.
            batch_size: If given, replaces the batch size that `data` has.
        """
        wrapped = data if isinstance(data, cls) else cls(data)
        if batch_size is None:
            return wrapped
        return replace(wrapped, batch_size=batch_size)

    @property
    def is_path(self) -> bool:
        """Whether the source is a file or a folder."""
        return _is_path(self.source)

    def __str__(self) -> str:
        return os.fspath(self.source) if self.is_path else "the data"


class LabelSource(Enum):
    """What `Data.labels` stands for."""

    CARRIED = auto()  # not given, so the data's own are used if it has any
    COLUMN = auto()
    FILE = auto()
    FOLDERS = auto()
    VALUES = auto()  # a sequence or a mapping


def label_source(data: Data) -> LabelSource:
    labels = data.labels
    if labels is None:
        return LabelSource.CARRIED
    if not _is_path(labels):
        return LabelSource.VALUES
    if labels == CLASS_FOLDERS or _holds_the_data(Path(labels), data):
        return LabelSource.FOLDERS
    if isinstance(labels, os.PathLike) or labels.lower().endswith(_LABEL_FILE_SUFFIXES) or Path(labels).is_file():
        return LabelSource.FILE
    return LabelSource.COLUMN


def with_absolute_paths(data: Data) -> Data:
    """The same data for a process in another working folder. Names of columns and of models on the Hub stay."""
    changes: dict[str, Any] = {}
    if data.is_path:
        changes["source"] = Path(data.source).absolute()
    for option in ("tokenizer", "preprocessor", "model_folder"):
        value = getattr(data, option)
        if _is_path(value) and Path(value).exists() and (option, value) != ("preprocessor", IMAGENET_NAME):
            changes[option] = Path(value).absolute()
    if label_source(data) in (LabelSource.FILE, LabelSource.FOLDERS) and data.labels != CLASS_FOLDERS:
        changes["labels"] = Path(data.labels).absolute()
    return replace(data, **changes)


def _are_one_or_two_texts(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) in (1, 2) and all(isinstance(each, str) for each in value)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _holds_the_data(folder: Path, data: Data) -> bool:
    return data.is_path and folder.is_dir() and Path(data.source).resolve().is_relative_to(folder.resolve())
