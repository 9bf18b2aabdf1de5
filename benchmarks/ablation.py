"""What each step of `auto` is worth: the change in output SQNR when it alone is switched off."""

import tempfile
from pathlib import Path

import calibrant
from benchmarks import datasets
from benchmarks.measuring import outputs, print_table, session, sqnr
from benchmarks.models import onnx_path
from calibrant.core.recipes.settings import ALGORITHMS

SAMPLES = {"resnet50": 64, "efficientnet": 128, "minilm": 400, "dinov2": 24}


def subjects(names):
    for name in names or (*SAMPLES, "ultraface"):
        if name == "ultraface":  # a depthwise network
            arrays = [
                (pixels - 127) / 128
                for pixels in datasets.resized_photos((320, 240), datasets.table("photos/labels.tsv")[:256])
            ]
            feeds = [{"input": array} for array in arrays]
            yield name, datasets.DATA / "onnx_models/ultraface_rfb320.onnx", feeds[:128], feeds[128:]
        else:
            batches = datasets.evaluation(name)[0][: SAMPLES.get(name, 128) // datasets.BATCH]
            yield name, onnx_path(name), datasets.calibration_folder(name), batches


def run(*names):
    rows = []
    for name, model, data, batches in subjects(names):
        stats, reference = calibrant.calibrate(model, data), outputs(session(model), batches)
        plans, figures = [], []
        for changes in ({}, *({algorithm: False} for algorithm in ALGORITHMS)):
            result = calibrant.quantize(model, stats=stats, recipe=calibrant.Recipe(**changes), verify=False)
            plans = plans or [result.plan]
            if changes and result.plan == plans[0]:
                figures.append(None)
                continue
            with tempfile.TemporaryDirectory() as scratch:
                result.save(Path(scratch, "q.onnx"))
                figures.append(min(map(sqnr, reference, outputs(session(Path(scratch, "q.onnx")), batches))))
        changed = ["unused" if figure is None else f"{figure - figures[0]:+.1f}" for figure in figures[1:]]
        rows.append([name, f"{figures[0]:.1f}", *changed])
    print_table("Change in dB without each step", ["model", "all, dB", *ALGORITHMS], rows)
