"""GGUF beside llama.cpp at the same size, and W4A16 beside its peers.

llama.cpp's programs must be on the PATH, and LLAMA_CPP must name a checkout with its converter.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.environments import python_with
from benchmarks.language_scores import LLAMA_SETTINGS, loaded, nearest, score_gguf, score_module, write_float_logits
from benchmarks.language_texts import EVALUATED, WINDOWS, write_texts
from benchmarks.measuring import THREADS, print_table, program_cost, shown
from benchmarks.models import CACHE

GROUP_SIZE = 64
HEADER = ["tool", "MB", "KL, WikiText", "perplexity", "KL, code", "CPU seconds", "peak GB"]


class Model(NamedTuple):
    repository: str
    llama_types: tuple = ()
    w4a16_peers: tuple = ()  # "nearest", or recipes of `language_peers`


MODELS = {
    "135m": Model("HuggingFaceTB/SmolLM2-135M-Instruct", ("IQ4_NL", "Q4_K_M"), ("gptq", "awq")),
    "360m": Model("HuggingFaceTB/SmolLM2-360M-Instruct", ("IQ4_NL", "Q4_K_M"), ("gptq",)),
    "1.7b": Model("HuggingFaceTB/SmolLM2-1.7B", ("Q4_K_M",)),
    "granite": Model("ibm-granite/granite-4.0-350m", ("Q4_K_M",), ("nearest", "gptq", "short-autoround")),
    "experts": Model("ibm-granite/granite-3.1-1b-a400m-instruct", ("Q4_K_M",), ("nearest",)),
}


def run(*arguments):
    """Arguments: models; "gguf" or "w4a16" for one table; +PEER for these of W4A16's peers alone;
    +reuse to take the peers' rows from the last run.
    """
    options = [argument[1:] for argument in arguments if argument.startswith("+")]
    for name in [argument for argument in arguments if argument in MODELS] or ["135m"]:
        model = MODELS[name]
        contest = Contest(name, reuse="reuse" in options)
        if "w4a16" not in arguments and model.llama_types:
            print_table(f"{model.repository}, GGUF", HEADER, map(_shown, contest.gguf_rows(model.llama_types)))
        peers = [option for option in options if option != "reuse"] or model.w4a16_peers
        if "gguf" not in arguments and peers:
            print_table(f"{model.repository}, W4A16", HEADER, map(_shown, contest.w4a16_rows(peers)))


class Contest:
    def __init__(self, name, reuse):
        files = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
        self.checkpoint = Path(snapshot_download(MODELS[name].repository, allow_patterns=files))
        self.folder = CACHE / "language" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.float_file = self.folder / "f16.gguf"
        self.reuse = reuse
        write_texts(self.checkpoint, self.folder)

    def gguf_rows(self, llama_types):
        imatrix = self.kept("imatrix", self.prepare_llama)
        for kind in llama_types:
            peer = self.kept(kind, partial(self.llama_row, kind, imatrix))
            yield peer
            output = self.folder / f"calibrant-{kind}.gguf"
            cost = self.calibrant(output, "--data", self.folder / "calibration.txt", "--max-size", peer["bytes"])
            yield self.gguf_row("Calibrant, at that size", output, cost)

    def w4a16_rows(self, peers):
        for peer in peers:
            yield self.kept(peer, self.nearest_row if peer == "nearest" else partial(self.compressor_row, peer))
        output = self.folder / "calibrant-w4a16"
        settings = ("--target", "compressed-tensors", "--weights", "int4", "--block-size", GROUP_SIZE)
        cost = self.calibrant(output, "--data", self.folder / "calibration.txt", *settings)
        yield self.folder_row("Calibrant", output, cost)

    def calibrant(self, output, *arguments):
        """Without verification no text is held out, so it calibrates on the same tokens as the peers."""
        command = (sys.executable, "-m", "calibrant", "quantize", self.checkpoint, "-o", output, "--no-verify")
        return program_cost(*command, "--workers", THREADS, *arguments)._asdict()

    def prepare_llama(self):
        """Writes the float file, its logits and the imatrix, and gives the imatrix's cost."""
        converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
        program_cost(sys.executable, converter, self.checkpoint, "--outtype", "f16", "--outfile", self.float_file)
        for text in EVALUATED:
            write_float_logits(self.float_file, self.folder, text)
        source = ("-f", self.folder / "calibration.txt", "--chunks", WINDOWS["calibration"])
        arguments = ("-m", self.float_file, *source, *LLAMA_SETTINGS, "--no-ppl", "-o", self.folder / "imatrix.gguf")
        return program_cost("llama-imatrix", *arguments)._asdict()

    def llama_row(self, kind, imatrix):
        output = self.folder / f"{kind}.gguf"
        arguments = ("--imatrix", self.folder / "imatrix.gguf", self.float_file, output, kind, THREADS)
        cost = program_cost("llama-quantize", *arguments)
        both = {
            "cpu_seconds": imatrix["cpu_seconds"] + cost.cpu_seconds,
            "peak_gb": max(imatrix["peak_gb"], cost.peak_gb),
        }
        return self.gguf_row(f"llama.cpp {kind}, imatrix", output, both)

    def compressor_row(self, recipe):
        python = python_with("compressor", "llmcompressor==0.15.*")
        script = Path(__file__).with_name("language_peers.py")
        output = self.folder / recipe
        # -P keeps this folder's modules, such as datasets.py, off the peer's path.
        cost = program_cost(python, "-P", script, recipe, self.checkpoint, self.folder / "calibration.npy", output)
        return self.folder_row(f"llm-compressor, {recipe}", output, cost._asdict())

    def nearest_row(self):
        return {"tool": "Rounding to nearest", **self.scores(nearest(self.checkpoint, GROUP_SIZE))}

    def gguf_row(self, tool, file, cost):
        scores = {text: score_gguf(file, self.folder, text) for text in EVALUATED}
        return {"tool": tool, "bytes": file.stat().st_size, **cost, **scores}

    def folder_row(self, tool, output, cost):
        size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
        return {"tool": tool, "bytes": size, **cost, **self.scores(loaded(output))}

    def scores(self, module):
        return {text: score_module(module, self.checkpoint, self.folder, text) for text in EVALUATED}

    def kept(self, name, measure):
        """A peer's result, which is also stored for +reuse."""
        file = self.folder / f"{name}.json"
        if not (self.reuse and file.exists()):
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())


def _shown(row):
    divergence, perplexity = row["wikitext"]
    code_divergence, _ = row["code"]
    figures = [f"{divergence:.4f}", f"{perplexity:.2f}", f"{code_divergence:.4f}"]
    megabytes = row["bytes"] / 1e6 if "bytes" in row else None
    return [row["tool"], shown(megabytes), *figures, shown(row.get("cpu_seconds"), 0), shown(row.get("peak_gb"))]
