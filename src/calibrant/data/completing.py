"""Completes the options of a `Data` from the folder that holds a model's configs."""

from dataclasses import replace
from pathlib import Path

from calibrant.data.kinds import KIND_BY_SUFFIX, Kind, kind_of
from calibrant.data.options import Data
from calibrant.data.sources import listing_of
from calibrant.data.tokenizer import holds_tokenizer


def complete_data(data: Data, folder: Path) -> Data:
    """The same data, to be read with the model's own tokenizer, processor and config. Options that are given stay.

    Args:
        data: The data as the user gave it.
        folder: The local folder of the model's configs.
    """
    completed = replace(data, model_folder=data.model_folder or folder)
    if data.tokenizer is None and holds_tokenizer(folder) and _may_be_text(data):
        return replace(completed, tokenizer=folder)
    return completed


def _may_be_text(data: Data) -> bool:
    """A model that hears or sees has a tokenizer too, which must not turn the transcripts into the data."""
    if data.is_path and not Path(data.source).is_dir():
        return KIND_BY_SUFFIX.get(Path(data.source).suffix.lower(), Kind.TEXT) is Kind.TEXT
    listing = listing_of(data, specs=())
    if listing is None:
        return True  # what is in memory is told apart as it is read
    return all(kind_of(file, data) is Kind.TEXT for file in listing.files)
