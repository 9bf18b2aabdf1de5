"""int8: Calibrant's default beside ONNX Runtime and NNCF, on the same data."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.measuring import median_seconds, outputs, perplexity, print_table, process_cost, session, shown, sqnr
from benchmarks.models import MODELS, onnx_path

DEFAULT_MODELS = ("resnet50", "distilbert", "minilm", "vit", "gpt2", "mpnet", "dinov2")
HEADER = ["tool", "score", "SQNR, dB", "top-1 agreement", "speed", "size", "seconds", "peak GB"]


def calibrant_command(name, data, output, *options):
    return "-m", "calibrant", "quantize", onnx_path(name), "--data", data, "-o", output, "--no-verify", *options


def peer_command(peer, name, data, output):
    return "-m", "benchmarks.peers", peer, name, data, output


TOOLS = {
    "Calibrant": calibrant_command,
    "Calibrant, static only": lambda *paths: calibrant_command(*paths, "--activations", "uint8"),
    "ORT defaults": partial(peer_command, "ort_defaults"),
    "ORT tuned": partial(peer_command, "ort_tuned"),
    "ORT dynamic": partial(peer_command, "ort_dynamic"),
    "NNCF": partial(peer_command, "nncf_int8"),
}
# To keep a run short, the other models meet only the peer that never collapses.
CORE_MODELS, CORE_TOOLS = DEFAULT_MODELS[:4], ("Calibrant", "Calibrant, static only", "ORT dynamic")


def contest(name, tools, tokens=128):
    """For each tool: its model and cost, or None if it failed; and the speeds against float."""
    data, entries = datasets.calibration_folder(name), {"float": (onnx_path(name), (None, None))}
    with tempfile.TemporaryDirectory() as scratch:
        for index, (tool, command) in enumerate(tools.items()):
            path = Path(scratch, f"{index}.onnx")
            entries[tool] = (path, cost) if (cost := process_cost(*command(name, data, path))) else None
        found = {
            tool: (session(e[0]), e[0].stat().st_size / onnx_path(name).stat().st_size, e[1])
            for tool, e in entries.items()
            if e
        }
    feed = datasets.latency_feed(name, tokens)
    times = median_seconds([partial(model.run, None, feed) for model, _, _ in found.values()], turns=15, repeats=2)
    for tool in entries:
        if tool not in found:
            yield tool, None, ["failed"]
            continue
        model, size, (seconds, peak) = found[tool]
        speed = times[0] / times[list(found).index(tool)]
        yield tool, model, [f"{speed:.2f}x", f"{size:.1%}", shown(seconds), shown(peak, 2)]


def run(*names):
    for name in names or DEFAULT_MODELS:
        batches, labels = datasets.evaluation(name)
        task, rows = MODELS[name][1], []
        tools = {tool: command for tool, command in TOOLS.items() if name in CORE_MODELS or tool in CORE_TOOLS}
        for tool, model, costs in contest(name, tools):
            if model is None:
                rows.append([tool, *costs] + [""] * 6)
            elif task == "wikitext":
                rows.append([tool, shown(perplexity(model, batches), 2), "", "", *costs])
            else:
                got = outputs(model, batches)
                if tool == "float":
                    reference = got
                agreement = (
                    f"{np.mean(got.argmax(1) == reference.argmax(1)):.1%}" if task in ("imagenet", "sst2") else ""
                )
                figures = ["", ""] if tool == "float" else [shown(sqnr(reference, got)), agreement]
                rows.append([tool, shown(datasets.score(name, got, labels)), *figures, *costs])
        print_table(MODELS[name][0], HEADER, rows)
