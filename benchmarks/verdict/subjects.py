"""The models whose verdicts are checked: their samples, and a measure of damage that does not rely on Calibrant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import datasets, scores
from benchmarks.leaderboard import PEERS
from benchmarks.measuring import session, sqnr
from benchmarks.models import CACHE, DATA, MODELS, onnx_path
from benchmarks.verdict import samples

JUDGED = 40  # samples that Calibrant gets: as many as it holds out of 128


@dataclass(frozen=True)
class Subject:
    path: Path
    feeds: Callable  # gives `count` samples from the `first` on, in batches
    is_broken: Callable  # takes the float model's outputs and a copy's, each as a list over the batches
    judged: int = JUDGED
    fresh: int = 100  # other samples, for `is_broken`


def run_model(path, feeds):
    """The outputs for each batch, on the model's own runtime."""
    if Path(path).suffix == ".onnx":
        model = session(path)
        return [model.run(None, feed) for feed in feeds]
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    outputs = []
    for feed in feeds:
        interpreter.reset_all_variables()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], feed)
        interpreter.invoke()
        outputs.append([interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()])
    return outputs


def joined(outputs, index=0):
    return np.concatenate([np.asarray(batch[index], np.float32) for batch in outputs])


def top1_agreement(want, got):
    before, after = (joined(outputs) for outputs in (want, got))
    axis = 1 if before.ndim == 4 else -1
    return np.mean(before.argmax(axis) == after.argmax(axis))


def worst_sqnr(want, got):
    def flat(outputs, index):
        return np.concatenate([np.ravel(batch[index]) for batch in outputs]).astype(np.float64)

    return min(sqnr(flat(want, index), flat(got, index)) for index in range(len(want[0])))


def divergence(want, got):
    from scipy.special import log_softmax

    logs = ((log_softmax(a[0], axis=-1), log_softmax(b[0], axis=-1)) for a, b in zip(want, got, strict=True))
    return np.mean([np.sum(np.exp(p) * (p - q), axis=-1).mean() for p, q in logs])


def _f1(wanted, found):
    return 2 * sum(map(scores.matches, wanted, found)) / sum(map(len, wanted + found))


def _loses_classes(want, got):
    return not top1_agreement(want, got) >= 0.85


def _loses_signal(want, got):
    return not worst_sqnr(want, got) >= 15


def _loses_tokens(want, got):
    return not divergence(want, got) <= 0.25


def _loses_yolo_boxes(want, got):
    return _f1(*([scores.detections(rows) for rows in joined(outputs)] for outputs in (want, got))) < 0.75


def _loses_faces(want, got):
    """UltraFace's scores and corners, as YOLOv5's rows."""

    def as_rows(outputs):
        score, corners = joined(outputs, 0)[..., 1:], joined(outputs, 1)
        boxes = [(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]]
        return [[np.dstack([*boxes, score * (score > 0.7), np.ones_like(score)])]]

    return _loses_yolo_boxes(as_rows(want), as_rows(got))


def _loses_anchors(want, got):
    """BlazeFace: the anchors above a half, and their boxes and keypoints."""
    before, after = (joined(outputs, 1)[..., 0] > 0 for outputs in (want, got))
    f1 = 2 * np.sum(before & after) / (before.sum() + after.sum())
    return f1 < 0.75 or not sqnr(joined(want)[before], joined(got)[before]) >= 15


def _loses_best_boxes(want, got):
    """The ten best of a list, in any order."""
    before, after = joined(want)[:, :10, None, :4], joined(got)[:, None, :, :4]
    return np.mean(np.abs(before - after).max(axis=3).min(axis=2) < 16) < 0.75


@cache
def _recognizer():
    import transformers

    return transformers.pipeline("automatic-speech-recognition", MODELS["whisper"][0])


def word_error_rate(outputs, first):
    import jiwer
    from scipy.signal import resample_poly

    waves = [np.nan_to_num(resample_poly(np.ravel(batch[0]), 320, 441))[: 30 * 16_000] for batch in outputs]
    heard = [_recognizer()(wave, generate_kwargs={"language": "en", "max_new_tokens": 32})["text"] for wave in waves]
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return jiwer.wer(plain(samples.spoken_sentences(first, len(waves))), plain(heard))


def _loses_words(want, got):
    """By what Whisper hears."""
    return word_error_rate(got, _PIPER_JUDGED) > 0.4  # the float voice has about a tenth


_PIPER_JUDGED = 16
_BY_TASK = {
    **dict.fromkeys(("imagenet", "sst2", "speech"), _loses_classes),
    "wikitext": _loses_tokens,
    "detection": _loses_yolo_boxes,
}
_SLOW = {
    "vit": 40,
    "gpt2": 4,
    "yolov5n": 60,
    "wav2vec2": 7,
    "whisper": 7,
    "dinov2": 24,
    "resnet50": 64,
    "basic-pitch": 16,
}
_FEW = {"gpt2": 11, "wav2vec2": 13, "whisper": 13, "basic-pitch": 14}  # as many as their runs hold out


def _leaderboard_feeds(name, first, count):
    task = MODELS[name][1]
    if task in datasets.PHOTO_TASKS:
        return list(datasets.photos(name, datasets.table("photos/labels.tsv")[128:][first : first + count]))
    batches = _evaluation(name)
    size = len(next(iter(batches[0].values())))
    return batches[first // size : (first + count) // size]


@cache
def _evaluation(name):
    return datasets.evaluation(name)[0]


def _leaderboard(name):
    is_broken = _BY_TASK.get(MODELS[name][1], _loses_signal)
    feeds = partial(_leaderboard_feeds, name)
    return Subject(onnx_path(name), feeds, is_broken, _FEW.get(name, JUDGED), _SLOW.get(name, 96))


def _onnx(file, make, is_broken, **counts):
    """`make` gives arrays for the model's one input."""
    path = DATA / "onnx_models" / file
    name = session(path).get_inputs()[0].name
    return Subject(path, lambda first, count: [{name: array} for array in make(first, count)], is_broken, **counts)


def _litert(file, make, is_broken, **counts):
    return Subject(DATA / "tflite_models" / file, lambda first, count: list(make(first, count)), is_broken, **counts)


def _streaming(file, feeds_of):
    path = DATA / "onnx_models" / file
    return Subject(path, lambda *span: list(samples.streamed(path, *span, feeds_of)), _loses_signal, fresh=60)


def _pixels(size, convert):
    return lambda first, count: map(convert, samples.photos(first, count, size))


@cache
def _photos_with_faces():
    """Few of the photos show a face. These are the ones in which UltraFace is surest of one."""
    feeds = [{"input": _for_ultraface(photo)} for photo in samples.photos(0, 1000, (320, 240))]
    best = joined(run_model(DATA / "onnx_models/ultraface_rfb320.onnx", feeds))[..., 1].max(axis=1)
    return sorted(np.argsort(-best)[:100].tolist())


def _faces(size, convert):
    def make(first, count):
        return (convert(next(samples.photos(index, 1, size))) for index in _photos_with_faces()[first : first + count])

    return make


def _channels_first(pixels):
    return pixels.transpose(0, 3, 1, 2).copy()


def _for_ultraface(pixels):
    return _channels_first((pixels - 127) / 128)


def _for_squeezenet(pixels):
    return _channels_first(pixels[..., ::-1] - [104, 117, 123]).astype(np.float16)


def _around_zero(pixels):
    return pixels / 127.5 - 1


def _yolo_with_top_k():
    """YOLOv5n with its 100 best rows, as exports without suppression give them."""
    import onnx
    from onnx import helper, numpy_helper

    path = CACHE / "yolov5n-top-k.onnx"
    model = onnx.load(onnx_path("yolov5n"))
    constants = {"objectness": np.array(4), "k": np.array([100]), "only": np.array(0)}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    model.graph.node.extend(
        [
            helper.make_node("Gather", ["output0", "objectness"], ["scores"], axis=2),
            helper.make_node("TopK", ["scores", "k"], ["best", "order"]),
            helper.make_node("Gather", ["order", "only"], ["picked"]),
            helper.make_node("Gather", ["output0", "picked"], ["rows"], axis=1),
        ]
    )
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, [1, 100, 85]))
    onnx.save(model, path)
    return Subject(path, partial(_leaderboard_feeds, "yolov5n"), _loses_best_boxes, fresh=40)


def _notes(first, count):
    return (feed for batch in islice(_evaluation("basic-pitch"), first, first + count) for feed in batch.values())


SUBJECTS = {
    **{name: partial(_leaderboard, name) for name in PEERS},
    "yolov5n, top 100": _yolo_with_top_k,
    "mnist": lambda: _onnx(
        "mnist_cntk.onnx", lambda *span: (255 * each[None] for each in samples.digits(*span)), _loses_classes
    ),
    "squeezenet": lambda: _onnx("squeezenet_fp16.onnx", _pixels((224, 224), _for_squeezenet), _loses_classes),
    "ultraface": lambda: _onnx("ultraface_rfb320.onnx", _faces((320, 240), _for_ultraface), _loses_faces, fresh=60),
    "ppocr": lambda: _onnx("ppocr_mobile_v2_cls.onnx", samples.text_lines, _loses_classes),
    "dtln": partial(_streaming, "dtln_1.onnx", samples.dtln_feeds),
    "silero": partial(_streaming, "silero_vad.onnx", samples.silero_feeds),
    "piper": lambda: Subject(
        Path(samples.piper_path()), lambda *span: list(samples.phonemes(*span)), _loses_words, _PIPER_JUDGED, 10
    ),
    "vww.tflite": lambda: _litert(
        "vww_96_float.tflite", _pixels((96, 96), lambda pixels: pixels / 255), _loses_classes
    ),
    "resnet8.tflite": lambda: _litert("resnet8_float.tflite", _pixels((32, 32), np.asarray), _loses_classes),
    "lstm.tflite": lambda: _litert("trained_lstm.tflite", samples.digits, _loses_classes),
    "basic-pitch.tflite": lambda: _litert("basic_pitch.tflite", _notes, _loses_signal, judged=14, fresh=16),
    "selfie.tflite": lambda: _litert(
        "selfie_segmentation.tflite", _faces((256, 256), lambda pixels: pixels / 255), _loses_signal, fresh=60
    ),
    "blazeface.tflite": lambda: _litert(
        "face_detection_short_range.tflite", _faces((128, 128), _around_zero), _loses_anchors, fresh=60
    ),
    "blazeface-sparse.tflite": lambda: _litert(
        "face_detection_full_range_sparse.tflite", _faces((192, 192), _around_zero), _loses_anchors, fresh=60
    ),
}
