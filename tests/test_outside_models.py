"""The pitfall cases, and six trained models that other people exported."""

import csv
import re
from collections import Counter

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw, ImageFont

import calibrant
from tests.support import optimized_operators, outside_script, session, sqnr


@pytest.mark.parametrize("part", range(6))
def test_pitfalls(shared, part):
    check = outside_script(shared / "pitfalls/check.py")
    cases = sorted((shared / "pitfalls/cases").iterdir())[part::6]
    assert cases
    assert {case.name: fault for case in cases if (fault := check.fault(case))} == {}


def photos(shared, size):
    with (shared / "data/photos/labels.tsv").open() as file:
        names = [row["file"] for row in csv.DictReader(file, delimiter="\t")][:96]
    return [
        np.asarray(Image.open(shared / "data/photos" / name).resize(size), "f").transpose(2, 0, 1)[None]
        for name in names
    ]


def writing(size, texts, ink, paper):
    random = np.random.default_rng(0)
    for text in texts:
        image = Image.new("L", size, paper)
        font = ImageFont.load_default(int(size[1] * random.uniform(0.6, 0.85)))
        ImageDraw.Draw(image).text(
            np.array(size) / 2 + random.uniform(-2, 2, 2), text, ink, font, anchor="mm", stroke_width=0.5
        )
        yield np.asarray(image.rotate(random.uniform(-4, 4), fillcolor=paper), "f")


def voice(samples):
    """Vowel-like bursts over faint noise, at 16 kHz."""
    time = np.arange(samples) / 16000
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(5 * time)) / 16000
    formant = 600 + 250 * np.sin(9 * time)
    tone = sum(np.sin(k * phase) * (np.exp(-(((140 * k - formant) / 200) ** 2)) + 0.3 / k) for k in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.005, samples)
    return (0.1 * tone * np.maximum(np.sin(11 * time), 0) + noise).astype("f")


def streamed(path, frames, state):
    """Feeds for a model that takes its own last state."""
    model, batches = session(path), []
    names = [given.name for given in model.get_inputs()]
    for frame in frames:
        batches.append(dict(zip(names, (frame, state, np.array(16000)), strict=False)))
        state = model.run(None, batches[-1])[1]
    return batches


def realistic(name, path, shared):
    if name == "dtln_1":
        frames = np.lib.stride_tricks.sliding_window_view(voice(60_000), 512)[::128]
        return streamed(path, np.abs(np.fft.rfft(frames)).astype("f")[:, None, None], np.zeros((1, 2, 128, 2), "f"))
    if name == "silero_vad":
        frames = np.lib.stride_tricks.sliding_window_view(voice(160_000), 576)[::512]
        return streamed(path, frames[:, None].copy(), np.zeros((2, 1, 128), "f"))
    if name == "mnist_cntk":
        arrays = [image[None, None] for image in writing((28, 28), "0123456789" * 12, 255, 0)]
    elif name == "ppocr_mobile_v2_cls":
        words = [
            word for word in (shared / "data/wikitext2/wiki.valid.raw").read_text("utf-8")[:9000].split() if word[6:]
        ]
        lines = enumerate(writing((192, 48), words[:120], 20, 235))
        arrays = [np.tile(np.rot90(line, 2 * (i % 2)) / 127.5 - 1, (1, 3, 1, 1)) for i, line in lines]
    elif name == "squeezenet_fp16":
        arrays = [
            (p[:, ::-1] - np.reshape([104, 117, 123], (3, 1, 1))).astype("f2") for p in photos(shared, (224, 224))
        ]
    else:
        arrays = [(p - 127) / 128 for p in photos(shared, (320, 240))]
    return [{session(path).get_inputs()[0].name: array} for array in arrays]


def integer_kernels(model, folder):
    """Counted in the optimized graph, and in the branches of its If nodes."""
    optimized_operators(model, folder)
    graphs = [onnx.load(folder / "optimized.onnx").graph]
    found = Counter()
    for graph in graphs:
        for node in graph.node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if re.match(r"(Q|QLinear|DynamicQuantize)(Conv|Gemm|MatMul|LSTM)|\w+(Integer|NBits)", node.op_type):
                found[node.op_type] += 1
    return found


@pytest.mark.parametrize(
    "name", ["mnist_cntk", "squeezenet_fp16", "ultraface_rfb320", "ppocr_mobile_v2_cls", "dtln_1", "silero_vad"]
)
def test_trained_models(shared, name, tmp_path):
    path = shared / f"data/onnx_models/{name}.onnx"
    batches = realistic(name, path, shared)
    result = calibrant.quantize(path, [batch for index, batch in enumerate(batches) if index % 3])
    onnx.checker.check_model(result.model)
    assert sqnr(path, result, batches[::3]) > 18
    # Each node that is said to be on an integer kernel has one in the graph that the runtime runs, and no other does.
    claimed = Counter(kernel.kernel for kernel in result.comparison.kernels if kernel.integer)
    assert claimed == integer_kernels(result.model, tmp_path)
    assert claimed
