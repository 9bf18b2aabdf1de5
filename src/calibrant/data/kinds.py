"""The kinds of data files, and the reader of each."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from pathlib import Path

from calibrant.data import arrays, audio, images, text
from calibrant.data.item import Item
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError


class Kind(Enum):
    ARRAYS = "array"
    AUDIO = "audio"
    IMAGES = "image"
    TEXT = "text"


Reader = Callable[[Sequence[Path], Data, Sequence[InputSpec]], Iterator[Item]]

READERS: dict[Kind, Reader] = {
    Kind.ARRAYS: arrays.read_files,
    Kind.AUDIO: audio.read_files,
    Kind.IMAGES: images.read_files,
    Kind.TEXT: text.read_files,
}
KIND_BY_SUFFIX = {
    **dict.fromkeys(arrays.SUFFIXES, Kind.ARRAYS),
    **dict.fromkeys(audio.SUFFIXES, Kind.AUDIO),
    **dict.fromkeys(images.SUFFIXES, Kind.IMAGES),
    **dict.fromkeys(text.SUFFIXES, Kind.TEXT),
}
# Formats in which data comes, and for which there is no reader.
UNREAD_DATA_SUFFIXES = (
    *(".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nii"),
    *(".aac", ".amr", ".m4a", ".mp4", ".webm", ".wma"),
    *(".arrow", ".feather", ".mat", ".pb", ".pickle", ".pkl", ".pt", ".pth", ".tfrecord", ".xls", ".xlsx"),
    *(".bz2", ".gz", ".tar", ".xz", ".zip", ".zst"),
)
_MARKUP_SUFFIXES = (".docx", ".htm", ".html", ".json5", ".pdf", ".rtf", ".toml", ".xml", ".yaml", ".yml")


def kind_of(file: Path, data: Data) -> Kind:
    """The kind of a file that the user named. With a tokenizer, a file of no known format is plain text."""
    suffix = file.suffix.lower()
    if suffix in KIND_BY_SUFFIX:
        return KIND_BY_SUFFIX[suffix]
    if data.tokenizer is not None and suffix not in (*UNREAD_DATA_SUFFIXES, *_MARKUP_SUFFIXES):
        return Kind.TEXT
    raise CalibrantError(f"{file} is not a kind of data that Calibrant reads. Use one of: {' '.join(KIND_BY_SUFFIX)}.")
