"""Runs a GGUF file in llama.cpp's own programs: its logits, its tokens and its speed."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from calibrant.errors import CalibrantError, printable
from calibrant.llm.container import ServerError, Speed
from calibrant.llm.gguf.header import encoded, header_bytes, padding, read_header
from calibrant.support.files import without_folders

CHECKOUT = "LLAMA_CPP"  # the variable that names one

_PROGRAMS = ("llama-results", "llama-tokenize", "llama-bench")
# From 32 tokens at once, a build with BLAS multiplies in float. With fewer it rounds the inputs, as it does for each
# token that it generates. That can be ten times as slow, so it is used only where a trial shows it to matter.
_FEW_TOKENS = 31
_TRIED_TOKENS = 2 * _FEW_TOKENS
_NEGLIGIBLE_DIVERGENCE = 0.005
_TIMED_PROMPT = 128
_TIMED_ANSWER = 16


@contextmanager
def serving(path: Path, scratch: Path | None, threads: int) -> Iterator[LlamaCpp | None]:
    """None unless the programs are on the PATH, or built in the checkout. A copy of the file goes into `scratch`."""
    places = [os.environ.get("PATH", os.defpath)]
    if checkout := os.environ.get(CHECKOUT):
        places.append(str(Path(checkout, "build", "bin").expanduser()))
    programs = {name: found for name in _PROGRAMS if (found := shutil.which(name, path=os.pathsep.join(places)))}
    if len(programs) < len(_PROGRAMS):
        yield None
        return
    if scratch:
        scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="calibrant-", dir=scratch) as folder:
        yield LlamaCpp(programs, path.absolute(), Path(folder), threads)


def check_template_loads(template: Path) -> None:
    """Its result would not load either. A build that is too old for the family fails in other ways, and may pass."""
    with serving(template, None, threads=1) as server:
        try:
            if server:
                server.load()
        except ServerError as error:
            if "tensor" in str(error):
                raise CalibrantError(
                    f"llama.cpp does not load the model's template: {error}. Take the converter and the programs from "
                    "one version of llama.cpp, and let Calibrant run the converter. --no-verify skips this check."
                ) from error


class LlamaCpp:
    """One file in llama.cpp. See `Server`."""

    name = "llama.cpp"

    def __init__(self, programs: Mapping[str, str], path: Path, scratch: Path, threads: int) -> None:
        self._programs = programs
        self._path = path
        self._scratch = scratch
        self._threads = threads
        self._header = read_header(path)
        self._vocabulary_size = len(self._header.value("tokenizer.ggml.tokens") or ())
        self._rounding_matters: bool | None = None  # until a window is long enough to tell

    def load(self) -> None:
        self._run("llama-bench", "-m", self._path, "-p", 1, "-n", 0, "-r", 1, "--no-warmup", "--verbose")

    def tokens(self, text: str) -> list[int]:
        printed = self._run("llama-tokenize", "-m", self._path, "-f", self._file_with(text), "--ids", "--no-escape")
        return json.loads(printed.splitlines()[-1])

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        if self._rounding_matters is None and tokens.size > _FEW_TOKENS:
            self._rounding_matters = self._is_causal and self._differs_in_small_batches(tokens[:, :_TRIED_TOKENS])
        return self._logits(tokens, in_small_batches=bool(self._rounding_matters))

    @cached_property
    def _is_causal(self) -> bool:
        """Any other model needs a whole window at once."""
        return self._header.value(f"{self._header.value('general.architecture')}.attention.causal") is not False

    def _differs_in_small_batches(self, tokens: np.ndarray) -> bool:
        whole, in_parts = (torch.from_numpy(self._logits(tokens, small)).log_softmax(-1) for small in (False, True))
        divergence = float((whole.exp() * (whole - in_parts)).sum(-1).mean())
        return not divergence <= _NEGLIGIBLE_DIVERGENCE  # which also holds for NaN

    def _logits(self, tokens: np.ndarray, in_small_batches: bool) -> np.ndarray:
        # Where the vocabulary is odd, llama-results has room for its output only with a multiple of four tokens.
        filled = np.pad(tokens.ravel(), (0, -tokens.size % 4 if self._is_causal else 0), "edge")
        count = len(filled)
        results = self._scratch / "results.gguf"
        prompt = self._file_with("".join(map(self._numeral, filled.tolist())))
        sizes = ["-c", count, "-b", max(count, 32), "-ub", _FEW_TOKENS if in_small_batches else count]
        self._run("llama-results", "-m", self._reading_ids, "-f", prompt, "-o", results, "-t", self._threads, *sizes)
        found = read_header(results).tensors
        if not np.array_equal(found["tokens"].read().view(np.int32).ravel(), filled):
            raise ServerError("llama-results read other tokens than it was given")
        return found["logits"].read().view(np.float32).reshape(1, count, -1)[:, : tokens.size].copy()

    def speed(self) -> Speed:
        lengths = ["-p", _TIMED_PROMPT, "-n", _TIMED_ANSWER]
        printed = self._run("llama-bench", "-m", self._path, *lengths, "-r", 1, "-t", self._threads, "-o", "json")
        prompt, answer = (timing["avg_ts"] for timing in json.loads(printed))
        return Speed(prompt, answer)

    @cached_property
    def _reading_ids(self) -> Path:
        """The programs take only text, so this copy of the file has a vocabulary in which each token is its number."""
        keys = {key: value for key, value in self._header.keys.items() if not key.startswith("tokenizer.")}
        keys["general.name"] = encoded("copy")
        keys["tokenizer.ggml.model"] = encoded("rwkv")  # which takes the longest token that fits, and adds none
        keys["tokenizer.ggml.tokens"] = encoded(list(map(self._numeral, range(self._vocabulary_size))))
        copy = self._scratch / "model.gguf"
        try:
            with copy.open("wb") as file:
                file.write(header_bytes(keys, (tensor.info for tensor in self._header.tensors.values())))
                for tensor in self._header.tensors.values():
                    file.write(tensor.read().data)
                    file.write(padding(tensor.info.size))
        except OSError as error:
            raise ServerError(f"the copy that it reads could not be written ({error.strerror})") from error
        return copy

    @staticmethod
    def _numeral(token: int) -> str:
        return f"{token},"

    def _file_with(self, text: str) -> Path:
        file = self._scratch / "prompt.txt"
        file.write_bytes(text.encode())
        return file

    def _run(self, program: str, *arguments: object) -> str:
        command = [self._programs[program], *map(str, arguments)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            cause = next(
                (line for line in lines if "error" in line or "GGML_ASSERT" in line), f"exit status {done.returncode}"
            )
            raise ServerError(f"{program} failed ({printable(without_folders(cause)).strip()[:200]})")
        return done.stdout.decode(errors="replace")
