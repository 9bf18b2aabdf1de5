"""How often an interval holds the truth, and how often a budget that was met is broken on fresh samples."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import calibrant
from benchmarks import scores
from benchmarks.measuring import print_table
from benchmarks.models import CACHE
from benchmarks.verdict.subjects import JUDGED, SUBJECTS, Subject, divergence, joined, run_model, top1_agreement
from benchmarks.verdict.subjects import worst_sqnr as sqnr

RUNS = 60


def _detections_kept(want, got):
    """As the manual defines it: a box that float misses by less than 0.1 is not invented."""
    before, after = ([scores.detections(batch[0][0]) for batch in outputs] for outputs in (want, got))
    nearly = [scores.detections(batch[0][0], scores.CONFIDENCE - 0.1) for batch in want]
    matches = sum(map(scores.matches, before, after))
    near_misses = sum(map(scores.matches, nearly, after)) - matches
    return matches / max(sum(map(len, before)), sum(map(len, after)) - near_misses)


def _regression_agreement(want, got):
    return 1 - np.sqrt(np.mean((joined(got) - joined(want)) ** 2) / joined(want).var())


# Each figure: how the truth is worked out, and where the comparison has its interval.
FIGURES = {
    "SQNR": (sqnr, lambda said: said["sqnr_interval"]),
    "top-1 agreement": (top1_agreement, lambda said: said["task"]["interval"]),
    "detections kept": (_detections_kept, lambda said: said["task"]["interval"]),
    "1 - relative error": (_regression_agreement, lambda said: said["task"]["interval"]),
    "KL divergence": (divergence, lambda said: said["outputs"][0]["kl_interval"]),
}


def _built(name, outputs, text, **weights):
    """A small model on rows of normal numbers."""
    header = f'<ir_version: 9, opset_import: ["" : 17]> g (float[N, 64] x) => (float[N, {outputs[1]}] {outputs[0]})'
    model = onnx.parser.parse_model(f"{header} {{ a = MatMul(x, u) r = Relu(a) {text} }}")
    random = np.random.default_rng(0)
    for key, value in {"u": (64, 64), **weights}.items():
        array = random.normal(0, 1 / 8, value) if isinstance(value, tuple) else np.array(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), key))
    CACHE.mkdir(parents=True, exist_ok=True)
    onnx.save(model, CACHE / f"{name}.onnx")

    def feeds(first, count):
        seeds = range(first // 8, (first + count) // 8)
        return [{"x": np.random.default_rng([1, seed]).standard_normal((8, 64), np.float32)} for seed in seeds]

    return Subject(CACHE / f"{name}.onnx", feeds, None)


def _short_windows():
    """GPT-2 on 64 tokens at a time, so that the truth can rest on many windows."""
    subject = SUBJECTS["gpt2"]()
    windows = np.concatenate([feed["input_ids"] for feed in subject.feeds(0, 16)]).reshape(-1, 1, 64)
    return Subject(subject.path, lambda first, count: [{"input_ids": ids} for ids in windows[first:][:count]], None, 12)


MODELS = SUBJECTS | {
    # A few close calls hold nearly all of its error.
    "close calls": lambda: _built(
        "close-calls",
        ("logits", 2),
        "f = MatMul(r, v) g = Mul(f, k) t = Tanh(g) logits = MatMul(t, w)",
        v=(64, 1),
        k=25,
        w=[[4, -4]],
    ),
    "regression": lambda: _built("regression", ("y", 1), "y = MatMul(r, v)", v=(64, 1)),
    "gpt2": _short_windows,
}
# The samples that calibrate, those that stand for all data of that kind, and the figures.
COVERED = {
    "efficientnet": (128, 744, ["SQNR", "top-1 agreement"]),
    "distilbert": (128, 744, ["SQNR", "top-1 agreement"]),
    "minilm": (128, 2624, ["SQNR"]),
    "yolov5n": (64, 400, ["detections kept"]),
    "dinov2": (64, 400, ["SQNR"]),
    "gpt2": (32, 96, ["KL divergence"]),
    "resnet8.tflite": (128, 4000, ["SQNR", "top-1 agreement"]),
    "close calls": (128, 40_000, ["SQNR", "top-1 agreement"]),
    "regression": (128, 40_000, ["1 - relative error"]),
}
# Limits around what each model loses without a budget, so that some can be met and some cannot.
BUDGETED = {
    "resnet8.tflite": [{"max_drop": 0.03}, {"max_drop": 0.06}, {"max_drop": 0.1}, {"min_sqnr": 18}, {"min_sqnr": 22}],
    "vww.tflite": [{"max_drop": 0.01}, {"max_drop": 0.02}, {"min_sqnr": 30}, {"min_sqnr": 34}, {"min_sqnr": 38}],
    "close calls": [{"max_drop": 0.005}, {"max_drop": 0.01}, {"min_sqnr": 20}, {"min_sqnr": 25}, {"min_sqnr": 30}],
    "regression": [
        {"max_drop": 0.008},
        {"max_drop": 0.01},
        {"max_drop": 0.012},
        {"max_drop": 0.015},
        {"max_drop": 0.02},
    ],
}
_FRESH = 3000


def _rows(feeds):
    """One batch for each sample, so that they can be drawn one by one."""
    if not isinstance(feeds[0], dict):
        return feeds
    return [
        {name: array[row : row + 1] for name, array in feed.items()}
        for feed in feeds
        for row in range(len(next(iter(feed.values()))))
    ]


def _interval_rows(name, folder):
    subject = MODELS[name]()
    calibrating, population, figures = COVERED[name]
    path = folder / f"quantized{subject.path.suffix}"
    calibrant.quantize(subject.path, subject.feeds(0, calibrating), verify=False, output=path)
    pool = _rows(subject.feeds(calibrating, population))
    outputs = [run_model(model, pool) for model in (subject.path, path)]
    truths = {figure: FIGURES[figure][0](*outputs) for figure in figures}
    del outputs
    intervals = defaultdict(list)
    verdicts = []
    for seed in range(RUNS):
        drawn = np.random.default_rng(seed).choice(len(pool), min(subject.judged, JUDGED), replace=False)
        said = calibrant.compare(subject.path, path, [pool[index] for index in drawn]).to_dict()
        verdicts.append(said["verdict"])
        for figure in figures:
            intervals[figure].append(FIGURES[figure][1](said))
    for figure, truth in truths.items():
        low, high = np.array(intervals[figure]).T
        held = np.mean((low <= truth) & (truth <= high))
        usual = f"{np.median(low):.3g} to {np.median(high):.3g}"
        yield [name, figure, f"{truth:.3g}", usual, f"{held:.0%}", f"{verdicts.count('close') / RUNS:.0%}"]


def intervals(*names):
    header = ["model", "figure", "truth", "median interval", "holds the truth", "close"]
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for name in names or COVERED for row in _interval_rows(name, Path(folder)))
        print_table(f"Intervals, over {RUNS} draws each", header, rows)


def _is_broken(name, budget, want, got):
    if "min_sqnr" in budget:
        return sqnr(want, got) < budget["min_sqnr"]
    agreement = _regression_agreement if name == "regression" else top1_agreement
    return 1 - agreement(want, got) > budget["max_drop"]


def _budget_row(name, folder):
    subject = MODELS[name]()
    population = subject.feeds(0, 2 * _FRESH if name.endswith(".tflite") else 20 * _FRESH)
    order = np.random.default_rng(0).permutation(len(population))
    pool, fresh = ([population[index] for index in half] for half in np.array_split(order, 2))
    per_batch = len(_rows(pool[:1]))
    want = run_model(subject.path, fresh)
    path = folder / f"quantized{subject.path.suffix}"
    outcomes = []
    for seed in range(RUNS):
        budget = BUDGETED[name][seed % len(BUDGETED[name])]
        drawn = np.random.default_rng(seed).choice(len(pool), (128, 384)[seed % 2] // per_batch, replace=False)
        path.unlink(missing_ok=True)
        result = calibrant.quantize(subject.path, [pool[index] for index in drawn], output=path, **budget)
        is_undecided = result.to_dict()["budget"]["undecided"]
        is_broken = result.budget_met and _is_broken(name, budget, want, run_model(path, fresh))
        outcomes.append((result.budget_met, is_broken, is_undecided))
    return [name, RUNS, *np.sum(outcomes, axis=0)]


def budgets(*names):
    with tempfile.TemporaryDirectory() as folder:
        rows = (_budget_row(name, Path(folder)) for name in names or BUDGETED)
        print_table("Budgets", ["model", "runs", "met", "of those, broken", "inconclusive"], rows)
