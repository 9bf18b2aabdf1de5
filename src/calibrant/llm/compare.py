"""`compare_checkpoint`: a GGUF file or a compressed-tensors folder against the checkpoint that it was made from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from calibrant.data import Data
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.verdict import SampleRole
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.stacks import stored_stacks
from calibrant.llm.checkpoint.stored import tensors_of
from calibrant.llm.compressed.stacked import with_packable_experts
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
    stacks = stored_stacks(files) if target.packs_experts else {}
    if stacks and stacks.keys().isdisjoint(tensors_of(find_folder(path, checkpoint=True))):
        files = with_packable_experts(files, stacks)
    container = target.container_for(files)
    written = container.open(path)
    checkpoint = CheckpointModel(files, chosen_device)
    text = completed(data, checkpoint)
    assert text
    weight_files = list(path.glob("*.safetensors")) if target.is_folder else [path]
    comparison = Comparison(files.name, target.name, files.size, sum(file.stat().st_size for file in weight_files))
    with chosen_device.working():
        return with_accuracy(comparison, checkpoint, container, written, windows_of(text, checkpoint), SampleRole.GIVEN)
