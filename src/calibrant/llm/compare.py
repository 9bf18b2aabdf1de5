"""`compare_checkpoint`: a GGUF file or a compressed-tensors folder against the checkpoint that it was made from."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from calibrant.data import Data
from calibrant.data.pictures import has_images
from calibrant.errors import CalibrantError
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.verdict import SampleRole
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.stored import tensors_of
from calibrant.llm.container import NeedsTemplate
from calibrant.llm.formats import format_of
from calibrant.llm.texts import completed, windows_of
from calibrant.llm.verification import with_accuracy
from calibrant.support.files import PathLike


def compare_checkpoint(model: Any, quantized: PathLike, data: Data, device: str | None = None) -> Comparison:
    """Measure a written model on all of the data, and on a second kind of text.

    Args:
        model: The float checkpoint's folder, or its name on the Hub.
        quantized: A GGUF file of it, from any tool, or a compressed-tensors folder.
        data: The text to measure on.
        device: Where both models run. By default on the CPU.
    """
    chosen_device = Device.named(device)
    path = Path(quantized)
    target = format_of(path)
    files = CheckpointFiles(find_folder(model, checkpoint=True))
    if files.takes_images and has_images(data):
        files = files.with_vision()

    def stay_float(stacks: Collection[str]) -> bool:
        return not set(stacks).isdisjoint(tensors_of(find_folder(path, checkpoint=True)))

    checkpoint = CheckpointModel(target.arranged(files, stay_float), chosen_device)
    text = completed(data, checkpoint)
    assert text
    size = sum(file.stat().st_size for file in target.weight_files(path))
    comparison = Comparison(files.name, target.name, files.size, size, runtime=target.simulation)
    with chosen_device.working(), target.serving(path, None, chosen_device.threads) as server:
        try:
            written = target.container_for(checkpoint.files).open(path)
        except NeedsTemplate as lacking:
            if server is None:
                raise CalibrantError(
                    f"{files.name} has {lacking}, so its GGUF file can be measured only in llama.cpp. Put llama.cpp's "
                    "programs on the PATH."
                ) from lacking
            written = None
        comparison = with_accuracy(comparison, checkpoint, windows_of(text, checkpoint), written, server)
    return comparison.with_role(SampleRole.GIVEN, mostly_seen=False)
