"""LiteRT models quantized by Calibrant and by ai-edge-quantizer, each run on LiteRT and on TFLite Micro."""

import contextlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import calibrant
from benchmarks import audio, streaming
from benchmarks.datasets import CALIBRATION_SAMPLES
from benchmarks.faces import faces_kept
from benchmarks.litert_runtimes import OnLiteRt, on_micro
from benchmarks.measuring import median_seconds, print_table, shown, sqnr
from benchmarks.models import CACHE, DATA
from benchmarks.verdict.samples import digits, photos

FOLDER = DATA / "tflite_models"
EVALUATED = 500  # photos or digits
OTHER_MODES = {
    "Calibrant, int8 inputs and outputs": {"input_type": "int8", "output_type": "int8"},
    "Calibrant, int16 activations": {"activations": "int16"},
    "Calibrant, weights only": {"activations": "none"},
}


class Model(NamedTuple):
    # For "calibration" or "evaluation", which share nothing: recordings, each a stack of calls. Most have one call.
    recordings: Callable
    kept: Callable | None = None  # the share of the float model's answers that other outputs keep
    by_its_makers: str = ""


def _images(make):
    def recordings(part):
        first, count = (0, CALIBRATION_SAMPLES) if part == "calibration" else (1000 - EVALUATED, EVALUATED)
        return [image[None] for image in make(first, count)]

    return recordings


def _photos(side, black, white):
    return _images(
        lambda *span: (black + each * np.float32((white - black) / 255) for each in photos(*span, (side, side)))
    )


def _songs(part):
    return [array[None] for batch in audio.singing(part) for array in batch.values()]


def _classes_kept(want, got):
    return np.mean(want[0].argmax(1) == got[0].argmax(1))


MODELS = {
    "vww_96_float": Model(_photos(96, 0, 1), _classes_kept, "vww_96_int8"),
    "resnet8_float": Model(_photos(32, 0, 255), _classes_kept),
    "basic_pitch": Model(_songs),
    "face_detection_short_range": Model(_photos(128, -1, 1), faces_kept),
    "face_detection_full_range_sparse": Model(_photos(192, -1, 1), faces_kept),
    "selfie_segmentation": Model(_photos(256, 0, 1)),
    "trained_lstm": Model(_images(digits), _classes_kept),
    "dtln": Model(lambda part: list(streaming.recordings(part))),
}


def with_signature(path):
    """ai-edge-quantizer refuses a model that has none."""
    model = flatbuffer_utils.read_model(str(path))
    if not model.signatureDefs:
        main = model.subgraphs[0]
        inputs = [schema.TensorMapT(f"input_{number}", number) for number in main.inputs]
        outputs = [schema.TensorMapT(f"output_{number}", number) for number in main.outputs]
        model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]
    signed = CACHE / f"{path.stem}-signed.tflite"
    CACHE.mkdir(parents=True, exist_ok=True)
    flatbuffer_utils.write_model(model, str(signed))
    return signed


def by_ai_edge_quantizer(path, recordings):
    """It knows no streams, so each call comes with the state that the float model had there."""
    from ai_edge_quantizer import quantizer, recipe

    signed = with_signature(path)
    ((key, signature),) = Interpreter(model_path=str(signed)).get_signature_list().items()
    calls = [
        dict(zip(signature["inputs"], given, strict=True)) for given, _ in OnLiteRt(path.read_bytes()).calls(recordings)
    ]
    peer = quantizer.Quantizer(str(signed), recipe.static_wi8_ai8())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return bytes(peer.quantize(peer.calibrate({key: calls})).quantized_model)


def by_calibrant(path, recordings, **settings):
    return calibrant.quantize(path, recordings, verify=False, **settings).model


def worst_sqnr(want, got):
    return min(sqnr(*pair) for pair in zip(want, got, strict=True))


def rows_for(name, all_modes):
    subject = MODELS[name]
    path = streaming.model_file() if name == "dtln" else FOLDER / f"{name}.tflite"
    calibration = subject.recordings("calibration")
    evaluation = subject.recordings("evaluation")
    tools = {"float": lambda *_: path.read_bytes(), "Calibrant": by_calibrant}
    if all_modes:
        tools |= {label: partial(by_calibrant, **settings) for label, settings in OTHER_MODES.items()}
    tools["ai-edge-quantizer"] = by_ai_edge_quantizer
    if subject.by_its_makers:
        tools["its makers' int8 file"] = lambda *_: (FOLDER / f"{subject.by_its_makers}.tflite").read_bytes()
    models = {}
    outputs = {}
    for label, tool in tools.items():
        try:
            model = OnLiteRt(tool(path, calibration))
            outputs[label] = model.outputs(evaluation)
            models[label] = model
        except Exception as error:
            yield name, label, f"fails: {' '.join(str(error).split())[:100]}", "", "", "", ""

    seconds = median_seconds([model.interpreter.invoke for model in models.values()], turns=15)
    for (label, model), taken in zip(models.items(), seconds, strict=True):
        there = on_micro(model.content, evaluation[:1] if label == "float" else evaluation)
        micro = "does not run" if there is None else "runs"
        worst = kept = None
        if label != "float":
            worst = worst_sqnr(outputs["float"], outputs[label])
            kept = subject.kept and 100 * subject.kept(outputs["float"], outputs[label])
            if there is not None:
                micro = f"{worst_sqnr(outputs['float'], there) - worst:+.1f}"
        yield name, label, shown(worst), shown(kept), shown(len(model.content) / 1000), shown(1000 * taken, 3), micro


def run(*arguments):
    """Arguments: models, and +modes for Calibrant's other modes too."""
    warnings.simplefilter("ignore")
    names = [name for name in arguments if name != "+modes"] or MODELS
    header = ("model", "quantized by", "SQNR of the worst output, dB", "answers kept, %", "kB", "ms, one thread")
    rows = (row for name in names for row in rows_for(name, "+modes" in arguments))
    print_table("LiteRT", (*header, "on TFLite Micro, dB more"), rows)
