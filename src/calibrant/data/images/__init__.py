"""Image files, turned into the pixels that the model's own processor gives."""

from calibrant.data.images.decoding import SUFFIXES
from calibrant.data.images.reader import read_files

__all__ = ["SUFFIXES", "read_files"]
