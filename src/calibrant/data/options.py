"""`Data`: a source of samples, with the options for reading it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.files import PathLike


@dataclass(frozen=True)
class Data:
    """Wraps a path or an iterable when it needs options. Text needs `tokenizer`; images need their preprocessing.

    `tokenizer` is a tokenizer.json, its folder, a Hugging Face model name or a tokenizer object. `preprocessor` is a
    preprocessor_config.json, its folder or a model name. `mean` and `std` apply to pixels scaled to 0-1.
    """

    source: Any
    _: KW_ONLY
    batch_size: int | None = None
    max_batches: int | None = None
    tokenizer: Any = None
    text_column: str | None = None
    max_length: int | None = None
    preprocessor: PathLike | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    image_size: int | Sequence[int] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_batches", "max_length"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise CalibrantError(f"{name} must be a whole number of at least 1, not {value!r}.")

    @classmethod
    def of(cls, data: Any, batch_size: int | None = None) -> Data:
        wrapped = data if isinstance(data, cls) else cls(data)
        return wrapped if batch_size is None else replace(wrapped, batch_size=batch_size)

    @property
    def is_path(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    def __str__(self) -> str:
        return os.fspath(self.source) if self.is_path else "the data"
