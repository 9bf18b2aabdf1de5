import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.quantization import QuantType, quantize_static
from PIL import Image

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.passes.half import widen
from calibrant.data import Boxes
from calibrant.evaluate.tasks import recognise
from calibrant.evaluate.verdict import Verdict
from tests.evaluate.tasks.judging import images, judge, network_of
from tests.support import build, feeds, normal, session

IMAGES = 8
CLASSES = 3


def scene(found=10, candidates=200, seed=0):
    """Boxes on a grid, of which the first are objects, in a shuffled order: corners in pixels, and class scores."""
    cells = np.arange(candidates)
    starts = 4.0 * np.stack([cells % 16, cells // 16], axis=1)
    scores = np.full((candidates, CLASSES), 0.001)
    scores[cells[:found], cells[:found] % CLASSES] = 0.9
    order = np.random.default_rng(seed).permutation(candidates)
    return [np.tile(array[order], (IMAGES, 1, 1)).astype("f") for array in (np.hstack([starts, starts + 3]), scores)]


def centred(corners):
    return np.concatenate([(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]], axis=-1)


def with_background(scores):
    return np.concatenate([scores, 1 - scores.sum(axis=2, keepdims=True)], axis=2)


def yolov5(corners, scores):
    return {"output0": np.dstack([centred(corners), scores.max(2), scores / scores.sum(2, keepdims=True)])}


def yolov8(corners, scores):
    return {"output0": np.dstack([centred(corners), scores]).swapaxes(1, 2)}


def final(corners, scores):
    kept = scores[0].max(1) > 0.1
    return corners[:, kept], scores.max(2)[:, kept], scores.argmax(2)[:, kept]


def in_one_list(corners, scores):
    corners, scores, classes = final(corners, scores)
    image = np.broadcast_to(np.arange(IMAGES)[:, None], scores.shape)
    return {"detections": np.dstack([image, corners, classes, scores]).reshape(-1, 7).astype("f")}


FORMS = {
    "yolov5": yolov5,
    "yolov5 transposed": lambda *scene: {"output0": yolov5(*scene)["output0"].swapaxes(1, 2)},
    "yolov8": yolov8,
    "yolov8 transposed": lambda *scene: {"output0": yolov8(*scene)["output0"].swapaxes(1, 2)},
    "detr": lambda corners, scores: {"logits": np.log(with_background(scores)), "pred_boxes": centred(corners) / 64},
    "rt-detr": lambda corners, scores: {"logits": np.log(scores / (1 - scores)), "pred_boxes": centred(corners) / 64},
    "ssd": lambda corners, scores: {"scores": np.roll(with_background(scores), 1, axis=2), "boxes": corners / 64},
    "final, apart": lambda *scene: dict(zip(("boxes", "scores", "labels"), final(*scene), strict=True)),
    "final, joined": lambda *scene: {"dets": np.dstack(final(*scene)).astype("f")},
    "final, in one list": in_one_list,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("found", "agreement"), [(10, 1), (7, 0.7), (16, 10 / 16), (0, 0)])
def test_boxes_are_matched_by_overlap(form, found, agreement):
    accuracy = judge(form(*scene()), form(*scene(found, seed=1)), feed=images(IMAGES))
    assert (accuracy.task.name, accuracy.task.agreement) == ("detection", pytest.approx(agreement))
    assert not any(output.mismatched_batches for output in accuracy.outputs)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_labelled_boxes_are_found_through_the_crop(form):
    corners, _, classes = (array[0] for array in final(*scene()))
    on_file = corners / 64 * 0.5 + 0.25
    label = Boxes(on_file, classes + 1, {1: "a", 2: "b", 3: "c"})
    task = judge(form(*scene()), feed=images(IMAGES), labels=[label] * IMAGES, crop=(0.25, 0.25, 0.75, 0.75)).task
    assert (task.metric, task.float) == ("mAP", 1)


def test_lost_boxes_are_a_warning_whatever_the_sqnr():
    want = yolov8(*scene(40))
    want["output0"][:, 4:] *= 0.26 / 0.9
    got = {"output0": want["output0"].copy()}
    got["output0"][:, 4] *= 0.95
    accuracy = judge(want, got, feed=images(IMAGES))
    assert (accuracy.sqnr_db > 30, accuracy.task.agreement, accuracy.verdict) == (True, 26 / 40, Verdict.DIFFERENT)


def test_a_box_that_float_only_just_missed_is_not_invented():
    corners, scores = scene(16)
    nearly = np.where(scene(10)[1] == scores, scores, np.float32(0.2))
    assert judge(yolov8(corners, nearly), yolov8(corners, scores), feed=images(IMAGES)).task.agreement == 1


def test_images_without_objects_meet_no_budget():
    accuracy = judge(yolov5(*scene(0)), feed=images(IMAGES))
    assert (accuracy.task.name, accuracy.scoring.drop, accuracy.verdict) == ("detection", None, Verdict.UNMEASURED)


def test_map_is_that_of_pycocotools():
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    random = np.random.default_rng(0)
    starts = random.uniform(0, 40, (IMAGES, 6, 2))
    truth = np.dstack([starts, starts + random.uniform(10, 20, starts.shape)])
    classes = random.integers(0, CLASSES, (IMAGES, 6))
    boxes = (np.tile(truth, (1, 2, 1)) + random.normal(0, 1, (IMAGES, 12, 4))).astype("f")
    found = {"boxes": boxes, "scores": random.random((IMAGES, 12), "f"), "labels": np.tile(classes, 2)}
    labels = [Boxes(truth[i] / 64, classes[i], dict(enumerate("abc"))) for i in range(IMAGES)]

    def entries(corners, classes):
        for (image, index), category in np.ndenumerate(classes):
            left, top, right, bottom = corners[image, index].tolist()
            yield {"image_id": image, "category_id": int(category), "bbox": [left, top, right - left, bottom - top]}

    known = coco.COCO()
    known.dataset = {
        "images": [{"id": index} for index in range(IMAGES)],
        "categories": [{"id": index} for index in range(CLASSES)],
        "annotations": [e | {"id": i, "area": 1, "iscrowd": 0} for i, e in enumerate(entries(truth, classes), 1)],
    }
    known.createIndex()
    scored = zip(entries(boxes, found["labels"]), found["scores"].ravel().tolist(), strict=True)
    evaluation = COCOeval(known, known.loadRes([entry | {"score": score} for entry, score in scored]), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert judge(found, feed=images(IMAGES), labels=labels).task.float == pytest.approx(evaluation.stats[0])


def overlap(a, b):
    sides = [
        min(a[i] + a[i + 2] / 2, b[i] + b[i + 2] / 2) - max(a[i] - a[i + 2] / 2, b[i] - b[i + 2] / 2) for i in (0, 1)
    ]
    shared = max(sides[0], 0) * max(sides[1], 0)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def yolo_objects(rows):
    kept = []
    for row in sorted((r for r in rows[rows[:, 4] > 0.25] if r[4] * r[5:].max() > 0.25), key=lambda r: -r[4]):
        if not any(row[5:].argmax() == other[5:].argmax() and overlap(row, other) > 0.45 for other in kept):
            kept.append(row)
    return kept


def test_yolov5_agrees_with_a_count_by_hand(shared, tmp_path):
    photos = sorted((shared / "data/photos").glob("*.jpg"))[:32]
    pixels = [np.asarray(Image.open(path).resize((640, 640)), "f").transpose(2, 0, 1)[None] / 255 for path in photos]
    feeds = [{"images": array} for array in pixels]
    model = load(shared / "data/onnx_models/yolov5n_fp16.onnx").model
    widen(model)
    proto = ir.to_proto(model)
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    next(node for node in proto.graph.node if node.output == ["output0"]).attribute[0].i = onnx.TensorProto.FLOAT
    onnx.save(proto, tmp_path / "float.onnx")

    class Reader:
        get_next = staticmethod(iter([*feeds[:2], None]).__next__)

    quantize_static(tmp_path / "float.onnx", tmp_path / "static.onnx", Reader(), activation_type=QuantType.QUInt8)
    ours = calibrant.quantize(proto, feeds[:8], method="minmax", verify=False).model

    def objects(model):
        running = session(model)
        return [yolo_objects(running.run(None, feed)[0][0]) for feed in feeds[8:]]

    wanted = objects(proto)
    for quantized in (ours, onnx.load(tmp_path / "static.onnx")):
        kept = [
            any(box[5:].argmax() == other[5:].argmax() and overlap(box, other) >= 0.5 for other in found)
            for boxes, found in zip(wanted, objects(quantized), strict=True)
            for box in boxes
        ]
        comparison = calibrant.compare(proto, quantized, feeds[8:])
        assert (comparison.task.name, comparison.task.agreement) == (
            "detection",
            pytest.approx(np.mean(kept), abs=0.05),
        )
    assert "COLLAPSED" in comparison.warnings[0]


def test_overlapping_candidates_are_one_object():
    corners, scores = scene()
    twice = yolov8(np.hstack([corners, corners + 0.2]), np.hstack([scores, 0.9 * scores]))
    once = yolov8(np.hstack([corners, corners + 0.2]), np.hstack([scores, 0 * scores]))
    assert judge(twice, once, feed=images(IMAGES)).task.agreement == 1


def test_error_weights_count_the_boxes_and_the_scores_of_likely_candidates():
    outputs = yolov8(*scene())
    table = outputs["output0"]
    feed = images(IMAGES)
    weights = recognise(network_of(outputs), {}, outputs, feed).error_weights(outputs, feed)["output0"]
    assert np.array_equal(weights.any(axis=1), table[:, 4:].max(axis=1) > 0.5)
    assert np.sum((weights * table**2)[:, 4:]) == pytest.approx(1, rel=1e-3)


def ultralytics(extras, shares, gains=(1, 1), as_rows=False):
    """Boxes, two classes and more columns for 256 candidates, from branches as YOLOv8 joins them."""
    text = f"""(float[1, 3, 16, 16] x) => (float[1, {"256, C" if as_rows else "C, 256"}] output0) {{
        b = Conv(x, wb) sb = Sigmoid(b) sized = Mul(sb, small) boxes = Add(sized, anchors)
        c = Conv(x, wc, bias) scores = Sigmoid(c) e = Conv(x, we) se = Sigmoid(e) more = Mul(se, units)
        j = Concat <axis = 1> (boxes, scores, more) flat = Reshape(j, rows)
        output0 = {"Transpose <perm = [0, 2, 1]>" if as_rows else "Identity"} (flat) }}"""
    side = np.float32(1 if shares else 640)
    anchors = np.concatenate([np.mgrid[:16, :16] / 16, np.full((2, 16, 16), 0.03)]).astype("f")
    heads = {"wb": (4, 3, 1, 1), "wc": gains[0] * normal(2, 3, 1, 1), "we": gains[1] * normal(extras, 3, 1, 1)}
    constants = {"small": side / 50, "anchors": side * anchors, "units": side, "rows": [1, -1, 256]}
    return build(text, **heads, bias=np.float32([-5, -5]), **constants)


@pytest.mark.parametrize("extras", [1, 32, 51], ids=["oriented", "mask", "pose"])
@pytest.mark.parametrize(("shares", "as_rows"), [(False, False), (True, False), (False, True)])
def test_heads_with_further_columns_are_detectors_and_those_columns_count(extras, shares, as_rows):
    def compared(*gains):
        models = (ultralytics(extras, shares, each, as_rows) for each in ((1, 1), gains))
        return calibrant.compare(*models, feeds(1, 3, 16, 16, count=16))

    good = compared(0.995, 0.995)
    assert (good.task.name, good.verdict) == ("detection", "close")
    assert compared(0, 1).verdict == "collapsed"
    without_extras = compared(1, 0.5)
    assert (without_extras.task.agreement, without_extras.verdict) == (1, "different")


@pytest.mark.parametrize("width", [4, 16])
def test_scores_for_anchors_beside_offsets_are_a_detector(width):
    want = {"a": normal(IMAGES, 900, width), "conf": normal(IMAGES, 900, 1, scale=2) - 5}
    accuracy = judge(want, want | {"conf": want["conf"] - 1.5}, feed=images(IMAGES))
    kept = np.sum(want["conf"] - 1.5 > -np.log(3)) / np.sum(want["conf"] > -np.log(3))
    assert (accuracy.task.name, accuracy.task.agreement, accuracy.verdict) == ("detection", kept, Verdict.COLLAPSED)
    assert judge(want, want | {"a": want["a"] / 2}, feed=images(IMAGES)).verdict is Verdict.COLLAPSED


def test_boxes_that_match_but_have_all_moved_are_different():
    corners, scores = scene(40)
    accuracy = judge(
        yolov8(corners, scores), yolov8(corners + np.float32([0.7, 0, 0.7, 0]), scores), feed=images(IMAGES)
    )
    assert (accuracy.task.agreement, accuracy.sqnr_db > 30, accuracy.verdict) == (1, True, Verdict.DIFFERENT)


def test_scores_that_are_capped_above_the_threshold_are_noticed():
    corners, scores = scene()
    accuracy = judge(yolov8(corners, scores), yolov8(corners, np.minimum(scores, 0.7)), feed=images(IMAGES))
    assert (accuracy.task.agreement, accuracy.verdict) == (1, Verdict.DIFFERENT)
    assert "scores of the surest" in accuracy.findings[0].cause
