"""Input shapes are fixed from the data for a target that needs it, and a plan remembers them."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import calibrant
from calibrant import CalibrantWarning
from tests.support import build, feeds, mlp, normal, operators, sqnr, transformer

RELEASED = Path(__file__).parents[2] / "released"
FLATTENING = """(float[N, 4, H, W] x) => (float[N, 4, L] y) {
    c = Conv(x, w) s = Shape(c) head = Slice(s, zero, two)
    sizes = Concat <axis = 0> (head, rest) y = Reshape(c, sizes) }"""


def flattening():
    return build(FLATTENING, w=(4, 4, 1, 1), zero=np.array([0]), two=np.array([2]), rest=np.array([-1]))


def for_qnn(model, data=None, **options):
    return calibrant.quantize(model, data, target="qnn", workers=1, **{"verify": False} | options)


def shapes(values):
    return [[size.dim_value or size.dim_param for size in value.type.tensor_type.shape.dim] for value in values]


def test_inputs_and_outputs_are_fixed_and_sizes_are_no_longer_computed():
    data = feeds(2, 4, 3, 5)
    with pytest.warns(CalibrantWarning, match=r"fixed 'x' to \(2, 4, 3, 5\)"):
        model = for_qnn(flattening(), data).model
    onnx.checker.check_model(model, full_check=True)
    assert (shapes(model.graph.input), shapes(model.graph.output)) == ([[2, 4, 3, 5]], [[2, 4, 15]])
    assert not {"Shape", "Slice", "Concat"} & operators(model).keys()
    assert sqnr(flattening(), model, data, optimize=False) > 40


def test_a_stream_loses_no_batch():
    data = [*feeds(8, 32, count=20), {"x": normal(3, 32)}]
    result = for_qnn(mlp(), iter(data))
    assert shapes(result.model.graph.input) == [[8, 32]]
    assert sum(batch.samples for batch in result.stats.batches) == 163


def test_a_batch_size_decides():
    assert shapes(for_qnn(mlp(), feeds(8, 32, count=2), batch_size=1).model.graph.input) == [[1, 32]]


@pytest.mark.parametrize(("max_length", "length"), [(None, 9), (5, 5), (32, 32)])
def test_texts_come_one_at_a_time_at_the_length_of_the_longest(max_length, length):
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = ["a b", "b b a"] * 70 + ["a " * 9]
    result = for_qnn(transformer(), calibrant.Data(texts, tokenizer=tokenizer, max_length=max_length, max_batches=18))
    assert shapes(result.model.graph.input) == [[1, length]] * 2


@pytest.mark.parametrize(
    ("data", "evaluation"),
    [
        (feeds(2, 4, 3, 5, count=2) + feeds(2, 4, 3, 6, count=2), None),
        (feeds(2, 4, 3, 5, count=2) + feeds(3, 4, 3, 5, count=2), None),
        (feeds(2, 4, 3, 5, count=2), feeds(2, 4, 4, 5, count=2)),
    ],
)
def test_data_of_several_shapes_leaves_them_free_with_a_warning(data, evaluation):
    with pytest.warns(CalibrantWarning, match="needs fixed input shapes"):
        result = for_qnn(flattening(), data, eval_data=evaluation)
    assert shapes(result.model.graph.input) == [["N", 4, "H", "W"]]


def test_other_targets_keep_free_sizes():
    with warnings.catch_warnings():
        warnings.simplefilter("error", CalibrantWarning)
        result = calibrant.quantize(mlp(), feeds(16, 32), target="openvino", verify=False)
    assert shapes(result.model.graph.input) == [["N", 32]]


def test_statistics_of_the_model_as_it_was_given_still_fit():
    data = feeds(2, 4, 3, 5)
    model = for_qnn(flattening(), data, stats=calibrant.calibrate(flattening(), data)).model
    assert shapes(model.graph.input) == [[2, 4, 3, 5]]
    assert sqnr(flattening(), model, data, optimize=False) > 40


def test_a_saved_plan_replays_without_data(tmp_path):
    result = for_qnn(flattening(), feeds(2, 4, 3, 5))
    result.plan.save(tmp_path / "q.plan")
    assert calibrant.Plan.load(tmp_path / "q.plan") == result.plan
    assert calibrant.quantize(flattening(), plan=tmp_path / "q.plan", verify=False).model == result.model


def test_compare_cuts_the_data_to_the_quantized_models_shapes():
    result = for_qnn(mlp(), feeds(4, 32))
    assert calibrant.compare(mlp(), result, feeds(8, 32, count=2), target="qnn").samples == 16


@pytest.mark.parametrize("target", ["openvino", "qnn"])
def test_a_plan_of_version_3_replays_to_the_same_bytes(target):
    folder = RELEASED / "v3.plans"
    replayed = calibrant.quantize(folder / "adapted.onnx", plan=folder / f"adapted.{target}.plan", verify=False)
    assert replayed.model == onnx.load(folder / f"adapted.{target}.onnx")
