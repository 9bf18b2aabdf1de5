"""The formats that a language model is written in. This module imports none of their libraries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from calibrant.core.numerics.blocks import BlockFormat
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.recipes.settings import AUTO, DYNAMIC, NONE
from calibrant.errors import CalibrantError, import_extra
from calibrant.evaluate.runtime import Execution, Runtime
from calibrant.llm.compressed import GROUP_SIZES
from calibrant.llm.container import Container, Server

if TYPE_CHECKING:
    from calibrant.llm.checkpoint.files import CheckpointFiles

Serving = Callable[[Path, Path | None, int], AbstractContextManager[Server | None]]
"""Takes a finished model, a folder for large temporary files, and a number of threads."""

StayFloat = Callable[[Collection[str]], bool]


class Options(NamedTuple):
    """What decides a container's layout, besides the checkpoint."""

    activations: str | None  # their type, if they are rounded
    block_size: int | None
    template: Path | None  # the user's
    converted: Path | None  # where a template may be written


@dataclass(frozen=True)
class CheckpointFormat:
    """A format that `--target` can name.

    Attributes:
        name: What `--target` calls it.
        make_container: Lays a checkpoint out.
        arranged: The checkpoint with its experts as the format takes them. It is told which stacks are to stay float.
        is_folder: It is a folder, and not one file.
        weight_files: Those of a finished model.
        serving: Opens a finished model in its own runtime, where that is installed.
        simulation: What the result says where it is not.
        activations: What `--activations` may be.
        block_sizes: What `--block-size` may be.
        types: Types that `--weights` may name even where no matrix divides into their blocks.
        mixes_by_default: Each matrix gets a type of its own, also where no size is given.
        takes_templates: It can be laid out by `--template`, and so holds any family.
        check_template: Refuses one that the runtime does not load.
    """

    name: str
    make_container: Callable[[CheckpointFiles, Options], Container]
    arranged: Callable[[CheckpointFiles, StayFloat], CheckpointFiles]
    is_folder: bool
    weight_files: Callable[[Path], Iterable[Path]]
    serving: Serving = lambda path, scratch, threads: nullcontext()
    simulation: Runtime | None = None
    activations: tuple[str, ...] = (NONE,)
    block_sizes: tuple[int, ...] = ()
    types: Mapping[str, BlockFormat] = field(default_factory=dict)
    mixes_by_default: bool = False
    takes_templates: bool = False
    check_template: Callable[[Path], None] = lambda template: None

    def container_for(
        self,
        source: CheckpointFiles,
        activations: str = NONE,
        block_size: int | None = None,
        template: Path | None = None,
        converted: Path | None = None,
    ) -> Container:
        """Lay a checkpoint out in this format, or refuse it. Nothing is written but `converted`."""
        if activations not in (AUTO, *self.activations):
            raise CalibrantError(f"{self.name} takes the activations {', '.join(self.activations)}, not {activations}.")
        if block_size is not None and block_size not in self.block_sizes:
            sizes = ", ".join(map(str, self.block_sizes)) or "none, since each type has its own"
            raise CalibrantError(f"{self.name} cannot take the block size {block_size}. It takes: {sizes}.")
        if getattr(source.config, "quantization_config", None):
            raise CalibrantError(f"{source.folder.name} is quantized already. Give the float checkpoint.")
        rounded = {AUTO: None, NONE: None, DYNAMIC: "int8"}.get(activations, activations)
        return self.make_container(source, Options(rounded, block_size, template, converted))


def _gguf_container(source: CheckpointFiles, options: Options) -> Container:
    import_extra("gguf", "llm")
    from calibrant.llm.gguf.container import GgufContainer
    from calibrant.llm.gguf.opening import layout_of

    return GgufContainer(source, layout_of(source, options.template, options.converted))


def _arranged_for_gguf(files: CheckpointFiles, stay_float: StayFloat) -> CheckpointFiles:
    from calibrant.llm.checkpoint.stacks import stored_stacks, with_separate_experts

    return with_separate_experts(files, stored_stacks(files, only_plain=False))


def _arranged_for_compressed(files: CheckpointFiles, stay_float: StayFloat) -> CheckpointFiles:
    from calibrant.llm.checkpoint.stacks import stored_stacks
    from calibrant.llm.compressed.stacked import with_packable_experts

    if not files.is_causal_lm:
        raise CalibrantError(f"Of a {files.config.model_type!r} model, Calibrant writes only GGUF. Choose that target.")
    stacks = stored_stacks(files)
    return files if stay_float(stacks) else with_packable_experts(files, stacks)


def _gguf_parts(path: Path) -> set[Path]:
    import_extra("gguf", "llm")
    from calibrant.llm.gguf.header import read_header

    return {path, *(tensor.path for tensor in read_header(path).tensors.values())}


def _in_llama_cpp(path: Path, scratch: Path | None, threads: int) -> AbstractContextManager[Server | None]:
    import_extra("gguf", "llm")
    from calibrant.llm.gguf.llama_cpp import serving

    return serving(path, scratch, threads)


def _check_in_llama_cpp(template: Path) -> None:
    from calibrant.llm.gguf.llama_cpp import check_template_loads

    check_template_loads(template)


def _compressed_container(source: CheckpointFiles, options: Options) -> Container:
    from calibrant.llm.compressed.container import CompressedContainer

    return CompressedContainer(source, options.activations, options.block_size)


# llama.cpp rounds activations as its kernels need, and the file has no say in that.
GGUF = CheckpointFormat(
    "gguf",
    _gguf_container,
    _arranged_for_gguf,
    is_folder=False,
    weight_files=_gguf_parts,
    serving=_in_llama_cpp,
    simulation=Runtime(
        "PyTorch", Execution.SIMULATED, advice="To verify it in llama.cpp, put its programs on the PATH."
    ),
    types=GGUF_TYPES,
    mixes_by_default=True,
    takes_templates=True,
    check_template=_check_in_llama_cpp,
)
COMPRESSED_TENSORS = CheckpointFormat(
    "compressed-tensors",
    _compressed_container,
    _arranged_for_compressed,
    is_folder=True,
    weight_files=lambda folder: folder.glob("*.safetensors"),
    activations=(NONE, "int8", DYNAMIC, "fp8", "nvfp4"),  # "dynamic" is int8, which has a scale for each token
    block_sizes=GROUP_SIZES,
)
CHECKPOINT_FORMATS = {each.name: each for each in (GGUF, COMPRESSED_TENSORS)}


def format_of(written: Path) -> CheckpointFormat:
    """The format of a finished model."""
    return COMPRESSED_TENSORS if written.is_dir() else GGUF
