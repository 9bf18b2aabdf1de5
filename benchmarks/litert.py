"""LiteRT models quantized by Calibrant and by ai-edge-quantizer, each run on LiteRT's interpreter."""

import contextlib
import io
import warnings
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import calibrant
from benchmarks import audio
from benchmarks.datasets import CALIBRATION_SAMPLES, table
from benchmarks.measuring import median_seconds, print_table, shown, sqnr
from benchmarks.models import CACHE, DATA

FOLDER = DATA / "tflite_models"
EVALUATION_PHOTOS = 500
# The side of each image model's input, and the value of a white pixel.
IMAGE_MODELS = {"vww_96_float": (96, 1), "resnet8_float": (32, 255)}
MODELS = (*IMAGE_MODELS, "basic_pitch")
BY_ITS_MAKERS = {"vww_96_float": "vww_96_int8"}
OURS = {
    "Calibrant": {},
    "Calibrant, int8 inputs and outputs": {"input_type": "int8", "output_type": "int8"},
    "Calibrant, int16 activations": {"activations": "int16"},
    "Calibrant, weights only": {"activations": "none"},
}


def samples(name, part):
    """One array for each run. The two parts share no photo or recording."""
    if name not in IMAGE_MODELS:
        return [array for batch in audio.singing(part) for array in batch.values()]
    from PIL import Image

    side, white = IMAGE_MODELS[name]
    rows = table("photos/labels.tsv")
    rows = rows[:CALIBRATION_SAMPLES] if part == "calibration" else rows[-EVALUATION_PHOTOS:]
    photos = (Image.open(DATA / "photos" / row["file"]).convert("RGB").resize((side, side)) for row in rows)
    return [np.asarray(photo, np.float32)[None] * np.float32(white / 255) for photo in photos]


class Model:
    """It takes and gives floats, whatever the types of the file's input and outputs."""

    def __init__(self, content):
        self.size = len(content)
        self.interpreter = Interpreter(model_content=content, num_threads=1)
        self.interpreter.allocate_tensors()
        (self._input,) = self.interpreter.get_input_details()
        self._outputs = self.interpreter.get_output_details()

    def __call__(self, array):
        scale, zero_point = self._input["quantization"]
        if scale:
            limits = np.iinfo(self._input["dtype"])
            array = np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max).astype(limits.dtype)
        self.interpreter.set_tensor(self._input["index"], array)
        self.interpreter.invoke()
        return [self._floats(output) for output in self._outputs]

    def _floats(self, output):
        values = self.interpreter.get_tensor(output["index"]).astype(np.float32)
        scale, zero_point = output["quantization"]
        return (values - zero_point) * scale if scale else values

    def outputs(self, arrays):
        return [np.concatenate(parts) for parts in zip(*map(self, arrays), strict=True)]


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


def by_ai_edge_quantizer(path, arrays):
    from ai_edge_quantizer import quantizer, recipe

    signed = with_signature(path)
    ((key, signature),) = Interpreter(model_path=str(signed)).get_signature_list().items()
    peer = quantizer.Quantizer(str(signed), recipe.static_wi8_ai8())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ranges = peer.calibrate({key: [{signature["inputs"][0]: array} for array in arrays]})
        return bytes(peer.quantize(ranges).quantized_model)


def by_calibrant(path, arrays, **settings):
    return calibrant.quantize(path, arrays, verify=False, **settings).model


def rows_for(name):
    path = FOLDER / f"{name}.tflite"
    calibration = samples(name, "calibration")
    evaluation = samples(name, "evaluation")
    tools = {label: partial(by_calibrant, **settings) for label, settings in OURS.items()}
    tools["ai-edge-quantizer"] = by_ai_edge_quantizer
    models = {"float": Model(path.read_bytes())}
    if name in BY_ITS_MAKERS:
        models["its makers' int8 file"] = Model((FOLDER / f"{BY_ITS_MAKERS[name]}.tflite").read_bytes())
    outputs = {label: model.outputs(evaluation) for label, model in models.items()}
    for label, tool in tools.items():
        try:
            model = Model(tool(path, calibration))
            outputs[label] = model.outputs(evaluation)
            models[label] = model
        except Exception as error:
            yield name, label, f"fails: {' '.join(str(error).split())[:100]}", "", "", ""

    seconds = median_seconds([model.interpreter.invoke for model in models.values()], turns=15)
    for (label, model), taken in zip(models.items(), seconds, strict=True):
        pairs = list(zip(outputs["float"], outputs[label], strict=True))
        worst = None if label == "float" else min(sqnr(want, got) for want, got in pairs)
        agreement = None
        if name in IMAGE_MODELS:
            want, got = pairs[0]
            agreement = 100 * np.mean(want.argmax(1) == got.argmax(1))
        yield name, label, shown(worst), shown(agreement), shown(model.size / 1000), shown(1000 * taken, 3)


def run(*names):
    warnings.simplefilter("ignore")
    header = ("model", "quantized by", "SQNR of the worst output, dB", "top-1 agreement, %", "kB", "ms, one thread")
    print_table("LiteRT", header, (row for name in names or MODELS for row in rows_for(name)))
