"""4-bit weights in affine blocks of 64, every matrix including the head, beside ONNX Runtime and NNCF.

All tools calibrate on WikiText. Python code stands for text of another kind, on which overfitting shows.
"""

from functools import partial

import numpy as np

from benchmarks import datasets
from benchmarks.language_texts import python_code
from benchmarks.leaderboard import calibrant_command, contest, peer_command
from benchmarks.measuring import perplexity, print_table
from benchmarks.models import MODELS, onnx_path

TOOLS = {
    "Calibrant, nearest": lambda name, _, output: (
        "-m",
        "calibrant",
        "quantize",
        onnx_path(name),
        "-o",
        output,
        "--weights",
        "int4",
        "--no-verify",
    ),
    "Calibrant, with data": lambda *paths: calibrant_command(*paths, "--weights", "int4", "--no-verify"),
    "ORT nearest": partial(peer_command, "ort_int4_nearest"),
    "ORT GPTQ": partial(peer_command, "ort_int4_gptq"),
    "ORT k-quant": partial(peer_command, "ort_int4_k_quant"),
    "NNCF AWQ and scale estimation": partial(peer_command, "nncf_int4"),
}


SLOW_PEERS = ("ORT GPTQ", "ORT k-quant", "NNCF AWQ and scale estimation")
HEADER = [
    "tool",
    "perplexity",
    "gap closed",
    "KL, WikiText",
    "KL, code",
    "speed, one token",
    "size",
    "CPU seconds",
    "peak GB",
]
KL_WINDOWS = 4


def run(*arguments):
    """The argument +all adds the slow peers."""
    tools = {tool: command for tool, command in TOOLS.items() if "+all" in arguments or tool not in SLOW_PEERS}
    for name in [argument for argument in arguments if argument != "+all"] or ("smollm2", "gpt2"):
        print_table(MODELS[name][0], HEADER, _rows(name, contest(name, tools, tokens=1)))


def _rows(name, entries):
    wikitext, _ = datasets.evaluation(name)
    models = {entry.tool: entry.session for entry in entries if entry.session}
    perplexities = {tool: perplexity(model, wikitext) for tool, model in models.items()}
    on_wikitext = divergences(models, wikitext[:: len(wikitext) // KL_WINDOWS])
    on_code = divergences(models, code_windows(name))
    nearest = perplexities.get("Calibrant, nearest")
    rows = []
    for entry in entries:
        tool = entry.tool
        if tool not in models:
            rows.append([tool, "", "", "", "", *entry.costs])
            continue
        closed = ""
        if nearest and tool != "float":
            closed = f"{(nearest - perplexities[tool]) / (nearest - perplexities['float']):.0%}"
        figures = [f"{perplexities[tool]:.2f}", closed, f"{on_wikitext[tool]:.3f}", f"{on_code[tool]:.3f}"]
        rows.append([tool, *figures, *entry.costs])
    return rows


def code_windows(name):
    ids = datasets.tokenizer(name).encode(python_code()).ids
    windows = np.reshape(ids[: KL_WINDOWS * datasets.WINDOW], (KL_WINDOWS, 1, datasets.WINDOW))
    return [{"input_ids": window} for window in windows]


def divergences(models, batches):
    """Each model's mean KL divergence from the one called "float", for a token."""
    means = dict.fromkeys(models, 0.0)
    for batch in batches:
        reference = _log_probabilities(models["float"], batch)
        for tool in models.keys() - {"float"}:
            terms = np.exp(reference) * (reference - _log_probabilities(models[tool], batch))
            means[tool] += terms.sum(axis=1).mean() / len(batches)
    return means


def _log_probabilities(model, batch):
    logits = model.run(None, batch)[0][0]
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
