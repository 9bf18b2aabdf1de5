"""GGUF beside llama.cpp at the same size, and W4A16 beside llm-compressor. llama.cpp must be on the PATH."""

import json
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.environments import python_with
from benchmarks.language_scores import LLAMA_SETTINGS, llama, score_folder, score_gguf, write_float_logits
from benchmarks.language_texts import EVALUATED, WINDOWS, write_texts
from benchmarks.measuring import THREADS, print_table
from benchmarks.models import CACHE

MODELS = {"135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
LLAMA_TYPES = ("IQ4_NL", "Q4_K_M")
RECIPES = ("gptq", "awq")
HEADER = ["tool", "MB", "KL, WikiText", "perplexity", "KL, code", "CPU seconds"]


def run(*arguments):
    """Arguments: models; "gguf" or "w4a16" for one table; +RECIPE for these of llm-compressor's recipes alone;
    +reuse to take the peers' rows from the last run.
    """
    options = [argument[1:] for argument in arguments if argument.startswith("+")]
    recipes = [option for option in options if option != "reuse"] or RECIPES
    for name in [argument for argument in arguments if argument in MODELS] or ["135m"]:
        contest = Contest(name, reuse="reuse" in options)
        if "w4a16" not in arguments:
            print_table(f"{MODELS[name]}, GGUF", HEADER, map(_shown, contest.gguf_rows()))
        if "gguf" not in arguments:
            print_table(f"{MODELS[name]}, W4A16", HEADER, map(_shown, contest.w4a16_rows(recipes)))


class Contest:
    def __init__(self, name, reuse):
        files = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
        self.checkpoint = Path(snapshot_download(MODELS[name], allow_patterns=files))
        self.folder = CACHE / "language" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.float_file = self.folder / "f16.gguf"
        self.reuse = reuse
        write_texts(self.checkpoint, self.folder)

    def gguf_rows(self):
        imatrix_seconds = self.kept("imatrix", self.prepare_llama)
        for kind in LLAMA_TYPES:
            peer = self.kept(kind, partial(self.llama_row, kind, imatrix_seconds))
            yield peer
            output = self.folder / f"calibrant-{kind}.gguf"
            seconds = self.calibrant(output, "--data", self.folder / "calibration.txt", "--max-size", peer["bytes"])
            yield self.gguf_row("Calibrant, at that size", output, seconds)

    def w4a16_rows(self, recipes):
        for recipe in recipes:
            yield self.kept(recipe, partial(self.compressor_row, recipe))
        output = self.folder / "calibrant-w4a16"
        settings = ("--target", "compressed-tensors", "--weights", "int4", "--block-size", 64)
        seconds = self.calibrant(output, "--data", self.folder / "calibration.txt", *settings)
        yield self.folder_row("Calibrant", output, seconds)

    def calibrant(self, output, *arguments):
        """Without verification no text is held out, so it calibrates on the same tokens as the peers."""
        command = (sys.executable, "-m", "calibrant", "quantize", self.checkpoint, "-o", output, "--no-verify")
        return cpu_seconds(partial(_call, *command, *arguments))

    def prepare_llama(self):
        """Writes the float file, its logits and the imatrix, and gives the imatrix's seconds."""
        self.calibrant(self.float_file, "--weights", "f16")
        for text in EVALUATED:
            write_float_logits(self.float_file, self.folder, text)
        source = ("-f", self.folder / "calibration.txt", "--chunks", WINDOWS["calibration"])
        arguments = ("-m", self.float_file, *source, *LLAMA_SETTINGS, "--no-ppl", "-o", self.folder / "imatrix.gguf")
        return cpu_seconds(partial(llama, "llama-imatrix", *arguments))

    def llama_row(self, kind, imatrix_seconds):
        output = self.folder / f"{kind}.gguf"
        arguments = ("--imatrix", self.folder / "imatrix.gguf", self.float_file, output, kind, THREADS)
        seconds = imatrix_seconds + cpu_seconds(partial(llama, "llama-quantize", *arguments))
        return self.gguf_row(f"llama.cpp {kind}, imatrix", output, seconds)

    def compressor_row(self, recipe):
        python = python_with("compressor", "llmcompressor==0.15.*")
        script = Path(__file__).with_name("language_peers.py")
        output = self.folder / recipe
        arguments = (recipe, self.checkpoint, self.folder / "calibration.npy", output)
        # -P keeps this folder's modules, such as datasets.py, off the peer's path.
        seconds = cpu_seconds(partial(_call, python, "-P", script, *arguments))
        return self.folder_row(f"llm-compressor, {recipe}", output, seconds)

    def gguf_row(self, tool, file, seconds):
        scores = {text: score_gguf(file, self.folder, text) for text in EVALUATED}
        return {"tool": tool, "bytes": file.stat().st_size, "seconds": seconds, **scores}

    def folder_row(self, tool, output, seconds):
        scores = {text: score_folder(output, self.checkpoint, self.folder, text) for text in EVALUATED}
        size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
        return {"tool": tool, "bytes": size, "seconds": seconds, **scores}

    def kept(self, name, measure):
        """A peer's result, which is also stored for +reuse."""
        file = self.folder / f"{name}.json"
        if not (self.reuse and file.exists()):
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())


def cpu_seconds(action):
    """Of the processes that the action runs."""

    def so_far():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = so_far()
    action()
    return so_far() - before


def _call(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def _shown(row):
    divergence, perplexity = row["wikitext"]
    code_divergence, _ = row["code"]
    figures = [f"{divergence:.4f}", f"{perplexity:.2f}", f"{code_divergence:.4f}"]
    return [row["tool"], f"{row['bytes'] / 1e6:.1f}", *figures, f"{row['seconds']:.0f}"]
