"""`compare_checkpoint`: a GGUF file or a compressed-tensors folder against the checkpoint that it was made from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from calibrant.backends.containers import open_container
from calibrant.backends.torch.checkpoint.files import CheckpointFiles
from calibrant.backends.torch.checkpoint.model import CheckpointModel, one_torch_thread
from calibrant.data import Data
from calibrant.files import PathLike
from calibrant.hub import find_folder
from calibrant.measure.comparison import Comparison
from calibrant.measure.figures import SampleRole
from calibrant.pipeline.language.texts import completed, windows_of
from calibrant.pipeline.language.verification import with_accuracy
from calibrant.targets.compressed_tensors import COMPRESSED_TENSORS
from calibrant.targets.gguf import GGUF


def compare_checkpoint(model: Any, quantized: PathLike, data: Data) -> Comparison:
    """Measure a written model on all of the data, and on a second kind of text.

    Args:
        model: The float checkpoint's folder, or its name on the Hub.
        quantized: A GGUF file of it, from any tool, or a compressed-tensors folder.
        data: The text to measure on.
    """
    path = Path(quantized)
    target = COMPRESSED_TENSORS if path.is_dir() else GGUF
    files = CheckpointFiles(find_folder(model, checkpoint=True))
    container = open_container(target, files)
    written = container.open(path)
    checkpoint = CheckpointModel(files)
    text = completed(data, checkpoint)
    assert text
    weight_files = list(path.glob("*.safetensors")) if path.is_dir() else [path]
    comparison = Comparison(files.name, target.name, files.size, sum(file.stat().st_size for file in weight_files))
    with one_torch_thread():
        return with_accuracy(comparison, checkpoint, container, written, windows_of(text, checkpoint), SampleRole.GIVEN)
