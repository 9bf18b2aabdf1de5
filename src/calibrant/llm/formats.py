"""The formats that a language model is written in. This module imports none of their libraries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from calibrant.core.numerics.blocks import BlockFormat
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.recipes.settings import AUTO, NONE
from calibrant.errors import CalibrantError, import_extra
from calibrant.llm.compressed import GROUP_SIZES
from calibrant.llm.container import Container, FloatCheckpoint


@dataclass(frozen=True)
class CheckpointFormat:
    """A format that `--target` can name.

    Attributes:
        name: What `--target` calls it.
        make_container: Lays a checkpoint out, given whether the layers round their inputs, and the block size.
        is_folder: It is a folder, and not one file.
        activations: What `--activations` may be.
        block_sizes: What `--block-size` may be.
        types: Types that `--weights` may name even where no matrix divides into their blocks.
        mixes_by_default: Each matrix gets a type of its own, also where no size is given.
        packs_experts: It holds each expert's matrices apart, also where the checkpoint has them stacked.
    """

    name: str
    make_container: Callable[[FloatCheckpoint, bool, int | None], Container]
    is_folder: bool
    activations: tuple[str, ...] = (NONE,)
    block_sizes: tuple[int, ...] = ()
    types: Mapping[str, BlockFormat] = field(default_factory=dict)
    mixes_by_default: bool = False
    packs_experts: bool = False

    def container_for(
        self, source: FloatCheckpoint, activations: str = NONE, block_size: int | None = None
    ) -> Container:
        """Lay a checkpoint out in this format, or refuse it. Nothing is written."""
        if activations not in (AUTO, *self.activations):
            raise CalibrantError(f"{self.name} takes the activations {', '.join(self.activations)}, not {activations}.")
        if block_size is not None and block_size not in self.block_sizes:
            sizes = ", ".join(map(str, self.block_sizes)) or "none, since each type has its own"
            raise CalibrantError(f"{self.name} cannot take the block size {block_size}. It takes: {sizes}.")
        if getattr(source.config, "quantization_config", None):
            raise CalibrantError(f"{source.folder.name} is quantized already. Give the float checkpoint.")
        return self.make_container(source, activations not in (AUTO, NONE), block_size)


def _gguf_container(source: FloatCheckpoint, rounds_inputs: bool, block_size: int | None) -> Container:
    import_extra("gguf", "llm")
    from calibrant.llm.gguf.container import GgufContainer

    return GgufContainer(source)


def _compressed_container(source: FloatCheckpoint, rounds_inputs: bool, block_size: int | None) -> Container:
    from calibrant.llm.compressed.container import CompressedContainer

    return CompressedContainer(source, rounds_inputs, block_size)


# llama.cpp rounds activations as its kernels need, and the file has no say in that.
GGUF = CheckpointFormat("gguf", _gguf_container, is_folder=False, types=GGUF_TYPES, mixes_by_default=True)
COMPRESSED_TENSORS = CheckpointFormat(
    "compressed-tensors",
    _compressed_container,
    is_folder=True,
    activations=(NONE, "int8", "dynamic"),  # the last two are one: int8, with a scale for each token
    block_sizes=GROUP_SIZES,
    packs_experts=True,
)
CHECKPOINT_FORMATS = {each.name: each for each in (GGUF, COMPRESSED_TENSORS)}


def format_of(written: Path) -> CheckpointFormat:
    """The format of a finished model."""
    return COMPRESSED_TENSORS if written.is_dir() else GGUF
