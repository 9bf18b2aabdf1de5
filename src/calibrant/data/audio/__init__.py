"""Audio files, turned into the waveform or spectrogram that the model's own feature extractor gives."""

from calibrant.data.audio.decoding import SUFFIXES
from calibrant.data.audio.reader import read_files

__all__ = ["SUFFIXES", "read_files"]
