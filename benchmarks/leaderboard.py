"""int8: Calibrant's default beside ONNX Runtime and NNCF, on the same data."""

import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, scores
from benchmarks.measuring import median_seconds, outputs, perplexity, print_table, process_cost, session, shown
from benchmarks.models import MODELS, onnx_path

STATIC, DYNAMIC = "ORT static", "ORT dynamic"
# Each model's peer is the fastest that keeps its accuracy. "+nncf" among the arguments adds NNCF.
PEERS = {
    "resnet50": STATIC,
    "distilbert": DYNAMIC,
    "minilm": DYNAMIC,
    "vit": DYNAMIC,
    "gpt2": DYNAMIC,
    "yolov5n": STATIC,
    "efficientnet": STATIC,
    "basic-pitch": STATIC,
    "faces": STATIC,
    "wav2vec2": DYNAMIC,
    "whisper": DYNAMIC,
    "dinov2": DYNAMIC,
    "mpnet": DYNAMIC,
    "t5": DYNAMIC,
}
TURNS = 30
HEADER = ["model", "tool", "score", "SQNR, dB", "agreement", "worst, dB", "speed", "size", "CPU seconds", "peak GB"]
VERDICT_TITLE = "Calibrant's verdict, and the truth"
VERDICT_HEADER = ["model", "task", "samples", "verdict", "SQNR: said", "true", "agreement: said", "true"]


def calibrant_command(name, data, output, *options):
    return "-m", "calibrant", "quantize", onnx_path(name), "--data", data, "-o", output, "--json", *options


def peer_command(peer, name, data, output):
    return "-m", "benchmarks.peers", peer, name, data, output


TOOLS = {
    "Calibrant": calibrant_command,
    STATIC: partial(peer_command, "ort_tuned"),
    DYNAMIC: partial(peer_command, "ort_dynamic"),
    "NNCF": partial(peer_command, "nncf_int8"),
}


@dataclass
class Entry:
    """A tool's model, or None for `session` if the tool failed or the runtime does not load its model."""

    tool: str
    session: object = None
    costs: tuple = ("failed", "", "", "")  # speed, size, CPU seconds and peak memory
    printed: str = ""


def contest(name, tools, tokens=128):
    """An entry for the float model, and one for each tool."""
    data = datasets.calibration_folder(name)
    entries = [Entry("float", session(onnx_path(name)), ("100.0%", "", ""))]
    with tempfile.TemporaryDirectory() as scratch:
        for index, (tool, command) in enumerate(tools.items()):
            path, printed = Path(scratch, f"{index}.onnx"), Path(scratch, f"{index}.txt")
            cost = process_cost(*command(name, data, path), printed=printed)
            entries.append(_entry(name, tool, path, cost, printed.read_text()))
    running = [entry for entry in entries if entry.session]
    feed = datasets.latency_feed(name, tokens)
    times = median_seconds([partial(entry.session.run, None, feed) for entry in running], turns=TURNS, repeats=2)
    for entry, time in zip(running, times, strict=True):
        entry.costs = (f"{times[0] / time:.2f}x", *entry.costs)
    return entries


def _entry(name, tool, path, cost, printed):
    if cost is None:
        return Entry(tool)
    try:
        model = session(path)
    except Exception:  # the runtime's errors share no narrower base
        return Entry(tool, costs=("does not load", "", "", ""))
    size = path.stat().st_size / onnx_path(name).stat().st_size
    return Entry(tool, model, (f"{size:.1%}", shown(cost.cpu_seconds), shown(cost.peak_gb, 2)), printed)


def _figures(name, entries):
    """For each entry: its score, SQNR, agreement and worst sample, as far as they apply."""
    batches, labels = datasets.evaluation(name)
    for entry in entries:
        if entry.session is None:
            yield ["", "", "", ""]
        elif MODELS[name][1] == "wikitext":
            worst = ""
            if entry.tool != "float":
                worst = _worst_and_median(scores.window_sqnrs(entries[0].session, entry.session, batches))
            yield [shown(perplexity(entry.session, batches), 2), "", "", worst]
        elif entry.tool == "float":
            reference = outputs(entry.session, batches)
            yield [shown(scores.score(name, reference, labels)), "", "", ""]
        else:
            got = outputs(entry.session, batches)
            sqnr, agreement = scores.worst_sqnr(name, reference, got), scores.agreement(name, reference, got)
            worst = _worst_and_median(scores.sample_sqnrs(name, reference, got))
            yield [shown(scores.score(name, got, labels)), shown(sqnr), shown(agreement, 3), worst]


def _worst_and_median(sqnrs):
    """Of samples spread over the evaluation set: the worst SQNR, and how far it lies below the median."""
    chosen = np.array(sqnrs)[np.linspace(0, len(sqnrs) - 1, min(datasets.UNSEEN, len(sqnrs))).astype(int)]
    return f"{chosen.min():.1f} ({chosen.min() - np.median(chosen):.1f})"


def _verdict(name, printed, figures):
    """What Calibrant said of its own held-out samples, beside what was measured here on others."""
    said = json.loads(printed)
    task = said["task"]
    agreement = shown(task["agreement"], 3)
    if task["float"] is None and task["interval"]:
        agreement += " ({:.3f} to {:.3f})".format(*task["interval"])
    samples = f"{task['samples']} {said['data']}"
    sqnr = "{:.1f} ({:.1f} to {:.1f})".format(said["sqnr_db"], *said["sqnr_interval"])
    return [name, task["name"], samples, said["verdict"], sqnr, figures[1], agreement, figures[2]]


def verdicts(*names):
    """The second table of `run`, without the peers."""
    rows = []
    for name in names or PEERS:
        entries = contest(name, {"Calibrant": calibrant_command})
        rows.append(_verdict(name, entries[1].printed, list(_figures(name, entries))[1]))
    print_table(VERDICT_TITLE, VERDICT_HEADER, rows)


def run(*arguments):
    names = [argument for argument in arguments if argument != "+nncf"] or PEERS
    rows, said = [], []
    for name in names:
        tools = ["Calibrant", PEERS[name], *(["NNCF"] if "+nncf" in arguments else [])]
        entries = contest(name, {tool: TOOLS[tool] for tool in tools})
        for entry, figures in zip(entries, _figures(name, entries), strict=True):
            rows.append([name, entry.tool, *figures, *entry.costs])
            if entry.tool == "Calibrant" and entry.session:
                said.append(_verdict(name, entry.printed, figures))
    print_table("int8", HEADER, rows)
    print_table(VERDICT_TITLE, VERDICT_HEADER, said)
