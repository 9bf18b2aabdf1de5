"""Whole jobs from a name on the Hub, beside ONNX Runtime's dynamic quantization of the same export."""

import csv
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.datasets import table
from benchmarks.measuring import median_seconds, print_table, process_cost, session, sqnr
from benchmarks.models import CACHE, DATA

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DETECTOR = "facebook/detr-resnet-50"
CALIBRATION_PAIRS = 256
HELD_OUT_PAIRS = 512
CALIBRATION_PHOTOS = 12
HELD_OUT_PHOTOS = 24
CONFIDENT = 0.7  # the score above which a box counts
SAME_BOX = 0.5  # the overlap above which a box of the same class is kept


def run(*names):
    jobs = {"reranker": reranker, "tables": tables, "detr": detr}
    for name in names or jobs:
        with tempfile.TemporaryDirectory() as scratch:
            jobs[name](Path(scratch))


def reranker(scratch):
    from transformers import AutoTokenizer

    with (scratch / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *_pairs("dev.tsv", CALIBRATION_PAIRS)])
    files, cost = _models(RERANKER, scratch, "--data", scratch / "pairs.csv", "--text-column", "query,passage")
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    queries, passages = map(list, zip(*_pairs("test.tsv", HELD_OUT_PAIRS), strict=True))
    batches = [
        dict(tokenizer(queries[start : start + 16], passages[start : start + 16], padding=True, return_tensors="np"))
        for start in range(0, HELD_OUT_PAIRS, 16)
    ]
    sessions = {tool: session(file) for tool, file in files.items()}
    scores = {
        tool: np.concatenate([model.run(None, batch)[0] for batch in batches]) for tool, model in sessions.items()
    }
    accuracy = {tool: [f"{sqnr(scores['float'], scores[tool]):.1f}" if tool != "float" else ""] for tool in files}
    seconds = median_seconds(
        [lambda model=model: model.run(None, batches[len(batches) // 2]) for model in sessions.values()]
    )
    _print(f"{RERANKER}: {HELD_OUT_PAIRS} held-out pairs, 16 at a time", ["dB"], accuracy, files, seconds, cost)


def tables(scratch):
    """A model that is mostly its embedding table, at the size that the peer reaches with that table in 4 bits."""
    from transformers import AutoTokenizer

    exported = _export(MULTILINGUAL)
    peer = _with_4_bit_tables(exported, scratch)
    (scratch / "texts.txt").write_text("\n".join(text for text, _ in _pairs("dev.tsv", CALIBRATION_PAIRS)), "utf-8")
    options = ("--data", scratch / "texts.txt", "--max-size", peer.stat().st_size, "-o", scratch / "calibrant.onnx")
    cost = process_cost("-m", "calibrant", "quantize", MULTILINGUAL, *options, "--no-verify")
    files = {"float": exported, "Calibrant": scratch / "calibrant.onnx", "ORT, 4-bit table": peer}

    tokenizer = AutoTokenizer.from_pretrained(MULTILINGUAL)
    texts = list(dict.fromkeys(text for text, _ in _pairs("test.tsv", HELD_OUT_PAIRS)))
    settings = {"padding": True, "return_tensors": "np", "return_token_type_ids": True}
    batches = [dict(tokenizer(texts[start : start + 16], **settings)) for start in range(0, len(texts), 16)]
    sessions = {tool: session(file) for tool, file in files.items()}
    vectors = {tool: np.concatenate([_pooled(model, batch) for batch in batches]) for tool, model in sessions.items()}
    nearest = {tool: np.argsort(-each @ each.T)[:, 1:11] for tool, each in vectors.items()}
    accuracy = {"float": ["", ""]}
    for tool in list(files)[1:]:
        kept = np.mean([np.isin(before, after) for before, after in zip(nearest["float"], nearest[tool], strict=True)])
        accuracy[tool] = [f"{sqnr(vectors['float'], vectors[tool]):.1f}", f"{kept:.1%}"]
    runs = [lambda model=model: model.run(None, batches[len(batches) // 2]) for model in sessions.values()]
    title = f"{MULTILINGUAL}: {len(texts)} held-out sentences, 16 at a time"
    _print(title, ["dB", "of the 10 nearest, kept"], accuracy, files, median_seconds(runs, turns=15), cost)


def _with_4_bit_tables(exported, scratch):
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from benchmarks.peers import dynamic_options

    quantize_dynamic(exported, scratch / "dynamic.onnx", **dynamic_options() | {"op_types_to_quantize": ["MatMul"]})
    settings = {"op_types_to_quantize": ("Gather",), "quant_axes": (("Gather", 1),)}
    quantizer = MatMulNBitsQuantizer(str(scratch / "dynamic.onnx"), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, scratch / "peer.onnx")
    return scratch / "peer.onnx"


def _pooled(model, batch):
    sums = (model.run(None, batch)[0] * batch["attention_mask"][:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def detr(scratch):
    from PIL import Image
    from transformers import AutoImageProcessor

    photos = sorted((DATA / "photos").glob("*.jpg"))
    (scratch / "photos").mkdir()
    for photo in photos[:CALIBRATION_PHOTOS]:
        shutil.copy(photo, scratch / "photos")
    files, cost = _models(DETECTOR, scratch, "--data", scratch / "photos")
    processor = AutoImageProcessor.from_pretrained(DETECTOR)
    batches = [dict(processor(Image.open(photo), return_tensors="np")) for photo in photos[-HELD_OUT_PHOTOS:]]
    sessions = {tool: session(file) for tool, file in files.items()}
    found = {tool: [_boxes(model, batch) for batch in batches] for tool, model in sessions.items()}
    accuracy = {tool: [sum(map(len, boxes)), sum(map(_kept, found["float"], boxes))] for tool, boxes in found.items()}
    runs = [lambda model=model: model.run(None, batches[0]) for model in sessions.values()]
    title = f"{DETECTOR}: {HELD_OUT_PHOTOS} held-out photos"
    columns = [f"boxes above {CONFIDENT}", "of float's, kept"]
    _print(title, columns, accuracy, files, median_seconds(runs, turns=5, repeats=1), cost)


def _pairs(file, count):
    """Spread over the file, which is sorted by source."""
    rows = table(DATA / "stsb" / file)
    chosen = np.linspace(0, len(rows) - 1, count).astype(int)
    return [(rows[index]["sentence1"], rows[index]["sentence2"]) for index in chosen]


def _models(name, scratch, *data):
    """Each tool's file, and what Calibrant's whole command cost, its export included."""
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    from benchmarks.peers import dynamic_options

    cost = process_cost("-m", "calibrant", "quantize", name, *data, "-o", scratch / "calibrant", "--no-verify")
    if cost is None:
        raise SystemExit(f"Calibrant failed on {name}.")
    exported = _export(name)
    quant_pre_process(exported, scratch / "preprocessed.onnx", skip_symbolic_shape=True)
    quantize_dynamic(scratch / "preprocessed.onnx", scratch / "dynamic.onnx", **dynamic_options())
    files = {"float": exported, "Calibrant": scratch / "calibrant/model.onnx", "ORT dynamic": scratch / "dynamic.onnx"}
    return files, cost


def _export(name):
    from calibrant.graph.jobs.folders import open_folder
    from calibrant.support.files import atomic_write

    file = CACHE / "hub" / f"{name.partition('/')[2]}.onnx"
    if not file.exists():
        opened = open_folder(name)
        with atomic_write(file) as temporary:
            shutil.copyfile(opened.graph.files[0], temporary)
    return file


def _boxes(model, batch):
    """The class and the corners of each confident box."""
    (logits,), (boxes,) = model.run(["logits", "pred_boxes"], batch)
    scores = np.exp(logits - logits.max(1, keepdims=True))
    scores = (scores / scores.sum(1, keepdims=True))[:, :-1]
    corners = np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], axis=1)
    return [(row.argmax(), box) for row, box in zip(scores, corners, strict=True) if row.max() > CONFIDENT]


def _kept(expected, actual):
    """How many of the expected boxes have one of their own among the actual."""
    unmatched = list(actual)
    for kind, box in expected:
        overlaps = [_overlap(box, other) if other_kind == kind else 0 for other_kind, other in unmatched]
        if overlaps and max(overlaps) > SAME_BOX:
            del unmatched[int(np.argmax(overlaps))]
    return len(actual) - len(unmatched)


def _overlap(first, second):
    shared = np.prod(np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0))
    return shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)


def _print(title, columns, accuracy, files, seconds, cost):
    rows = []
    for (tool, file), taken in zip(files.items(), seconds, strict=True):
        whole_job = [f"{cost.cpu_seconds:.0f}", f"{cost.peak_gb:.1f}"] if tool == "Calibrant" else ["", ""]
        rows.append(
            [tool, *accuracy[tool], f"{seconds[0] / taken:.2f}x", f"{file.stat().st_size / 1e6:.0f}", *whole_job]
        )
    print_table(title, ["tool", *columns, "speed", "MB", "CPU seconds", "peak GB"], rows)
