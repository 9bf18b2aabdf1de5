"""Runs llama.cpp's own converter, which makes the template for a family that Calibrant does not write by itself."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calibrant.errors import CalibrantError, printable
from calibrant.hub import ModelFolder
from calibrant.hub.companions import copy_companions, tidy_configs
from calibrant.hub.layouts import SHARD_INDEX, SINGLE_SHARD
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stored import tensors_of
from calibrant.llm.gguf.builtin import name_in_file
from calibrant.llm.gguf.llama_cpp import CHECKOUT
from calibrant.llm.streaming import Pending, write_file
from calibrant.support.files import atomic_write, read_json, without_folders, write_text
from calibrant.support.progress import announce

SCRIPT = "convert_hf_to_gguf.py"
_PROGRAMS = (SCRIPT, "llama-convert-hf-to-gguf")
_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_DRAFTING = re.compile(r"mtp|nextn|eh_proj")
# Old checkpoints store the causal mask. transformers ignores it, and the converter fails on it.
_OLD_MASK = re.compile(r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Converter:
    command: tuple[str, ...]

    @classmethod
    def find(cls) -> Converter | None:
        """That of the checkout which LLAMA_CPP names, or else the one on the PATH."""
        if checkout := os.environ.get(CHECKOUT):
            script = Path(checkout, SCRIPT).expanduser().absolute()
            if not script.is_file():
                raise CalibrantError(f"{CHECKOUT} is {checkout}, which has no {SCRIPT}. Name a checkout of llama.cpp.")
            return cls((sys.executable, str(script)))
        program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
        return cls((program,)) if program else None

    def write_template(self, source: CheckpointFiles, path: Path) -> None:
        """transformers saves a model without its layers for drafting tokens, and the converter must be told so.

        It refuses to be told for a family that has none.
        """
        announce("running llama.cpp's converter")
        if not any(map(_DRAFTING.search, source.shapes)):
            with suppress(CalibrantError):
                return self._convert(source, path, "--no-mtp")
        return self._convert(source, path)

    def _convert(self, source: CheckpointFiles, path: Path, *options: str) -> None:
        """It sees only the weights and the configs, so it runs none of the checkpoint's code and copies no paths."""
        folder = source.folder
        # A script on the PATH asks for `python3`, which must be the one that has PyTorch.
        programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        environment = os.environ | {"PATH": programs, "HF_HUB_OFFLINE": "1"}
        with (
            tempfile.TemporaryDirectory(prefix="calibrant-", dir=path.parent) as scratch,
            atomic_write(path) as temporary,
        ):
            staged = _staged(source, Path(scratch, "model"))
            arguments = [staged, "--outtype", "auto", "--model-name", name_in_file(folder), "--outfile", temporary]
            command = [*self.command, *map(str, arguments), *options]
            done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if done.returncode:
                raise _failure(folder, done.stderr.decode(errors="replace"), done.returncode)


def command_for(folder: ModelFolder, output: str) -> str:
    """What a user types for the same."""
    model = ["--remote", folder.hub_name] if folder.hub_name else [folder.name]
    return shlex.join(["python", f"llama.cpp/{SCRIPT}", *model, "--outfile", output])


def _staged(source: CheckpointFiles, staged: Path) -> Path:
    folder = source.folder
    staged.mkdir()
    copy_companions(folder, staged)
    tidy_configs(staged)
    if source.config.model_type == "granitemoehybrid":
        _restore_layer_types(staged / "config.json")
    masks = {name for name, shape in source.shapes.items() if _OLD_MASK.search(name) and len(shape) != 1}
    if masks:
        kept = [tensor for name, tensor in tensors_of(folder).items() if name not in masks]
        write_file(staged / SINGLE_SHARD, [Pending(each.name, each.shape, each.dtype, each.read) for each in kept])
        return staged
    index = [folder.path / SHARD_INDEX] if len(folder.weights) > 1 else []
    for file in (*folder.weights, *index):
        link = staged / file.relative_to(folder.path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())
    return staged


def _restore_layer_types(file: Path) -> None:
    """transformers saves them under new names, and the converter would take every layer for a state-space one."""
    config = read_json(file)
    if types := config.get("layer_types"):
        write_text(file, json.dumps(config | {"layer_types": [_OLD_LAYER_TYPES.get(each, each) for each in types]}))


def _failure(folder: ModelFolder, printed: str, status: int) -> CalibrantError:
    lines = [line for line in printed.splitlines() if line.strip() and not line.startswith(("INFO", "WARNING"))]
    cause = printable(without_folders(lines[-1]))[:300].rstrip(".") if lines else f"exit status {status}"
    needs = "Install what it needs, with pip" if "ModuleNotFoundError" in printed else "Try a newer llama.cpp"
    return CalibrantError(
        f"llama.cpp's converter failed on {folder.name}: {cause}. {needs}, give a float GGUF file of the model as "
        "--template, or use --target compressed-tensors."
    )
