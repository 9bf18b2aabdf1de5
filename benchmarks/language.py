"""GGUF beside llama.cpp at the same size, and compressed-tensors beside its peers.

llama.cpp's programs must be on the PATH, and LLAMA_CPP must name a checkout with its converter.
"""

import json
import os
import sys
from collections.abc import Mapping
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
    peers: Mapping = {}  # for each type of compressed-tensors: "nearest", or recipes of `language_peers`
    float_type: str = "f16"


FLOAT_PEERS = ("plain", "gptq")  # its AutoRound takes FP4 weights only together with FP4 activations
MODELS = {
    "135m": Model("HuggingFaceTB/SmolLM2-135M-Instruct", ("IQ4_NL", "Q4_K_M"), {"int4": ("gptq", "awq")}),
    "360m": Model("HuggingFaceTB/SmolLM2-360M-Instruct", ("IQ4_NL", "Q4_K_M"), {"int4": ("gptq",)}),
    "1.7b": Model("HuggingFaceTB/SmolLM2-1.7B", ("Q2_K",)),
    "granite": Model(
        "ibm-granite/granite-4.0-350m",
        ("IQ2_M", "Q2_K", "IQ3_XXS", "Q4_K_M"),
        {
            "int4": ("nearest", "gptq", "short-autoround"),
            "nvfp4": FLOAT_PEERS,
            "mxfp4": FLOAT_PEERS,
            "fp8": FLOAT_PEERS,
        },
        float_type="f32",  # in float16 its activations overflow
    ),
    "experts": Model("ibm-granite/granite-3.1-1b-a400m-instruct", ("Q4_K_M",), {"int4": ("nearest",)}),
}


def run(*arguments):
    """Arguments: models; "gguf", or types of llama.cpp's or of compressed-tensors, for those rows alone;
    +PEER for these of compressed-tensors' peers alone; +reuse to take the peers' rows from the last run.
    """
    options = [argument[1:] for argument in arguments if argument.startswith("+")]
    wanted = {argument for argument in arguments if argument not in MODELS and not argument.startswith("+")}
    for name in [argument for argument in arguments if argument in MODELS] or ["135m"]:
        model = MODELS[name]
        contest = Contest(name, reuse="reuse" in options)
        if llama_types := [kind for kind in model.llama_types if not wanted or wanted & {kind, "gguf"}]:
            print_table(f"{model.repository}, GGUF", HEADER, map(_shown, contest.gguf_rows(llama_types)))
        for weights, peers in model.peers.items():
            if not wanted or weights in wanted:
                rows = contest.compressed_rows(weights, [option for option in options if option != "reuse"] or peers)
                print_table(f"{model.repository}, {weights}", HEADER, map(_shown, rows))


class Contest:
    def __init__(self, name, reuse):
        files = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
        self.checkpoint = Path(snapshot_download(MODELS[name].repository, allow_patterns=files))
        self.folder = CACHE / "language" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.float_file = self.folder / f"{MODELS[name].float_type}.gguf"
        self.reuse = reuse
        write_texts(self.checkpoint, self.folder)

    def gguf_rows(self, llama_types):
        imatrix = self.kept("imatrix", self.prepare_llama)
        for kind in llama_types:
            peer = self.kept(kind, partial(self.llama_row, kind, imatrix))
            yield peer
            output = self.folder / f"calibrant-{kind}.gguf"
            cost = self.calibrant(output, "--data", self.folder / "calibration.txt", "--max-size", peer["bytes"])
            row = self.gguf_row("Calibrant, at that size", output, cost)
            output.with_suffix(".json").write_text(json.dumps(row))  # for the plot
            yield row

    def compressed_rows(self, weights, peers):
        for peer in peers:
            measure = self.nearest_row if peer == "nearest" else partial(self.compressor_row, peer, weights)
            yield self.kept(f"{peer}-{weights}", measure)
        output = self.folder / f"calibrant-{weights}"
        settings = ("--target", "compressed-tensors", "--weights", weights)
        groups = ("--block-size", GROUP_SIZE) if weights == "int4" else ()
        cost = self.calibrant(output, "--data", self.folder / "calibration.txt", *settings, *groups)
        yield self.folder_row("Calibrant", output, cost)

    def calibrant(self, output, *arguments):
        """Without verification no text is held out, so it calibrates on the same tokens as the peers."""
        command = (sys.executable, "-m", "calibrant", "quantize", self.checkpoint, "-o", output, "--no-verify")
        return program_cost(*command, "--workers", THREADS, *arguments)._asdict()

    def prepare_llama(self):
        """Writes the float file, its logits and the imatrix, and gives the imatrix's cost."""
        converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
        program_cost(
            sys.executable, converter, self.checkpoint, "--outtype", self.float_file.stem, "--outfile", self.float_file
        )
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

    def compressor_row(self, recipe, weights):
        python = python_with("compressor", "llmcompressor==0.15.*")
        script = Path(__file__).with_name("language_peers.py")
        output = self.folder / f"{recipe}-{weights}"
        # -P keeps this folder's modules, such as datasets.py, off the peer's path.
        cost = program_cost(
            python, "-P", script, recipe, weights, self.checkpoint, self.folder / "calibration.npy", output
        )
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
