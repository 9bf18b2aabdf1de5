from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import calibrant
from calibrant import Recipe
from tests.support import cnn, feeds, mlp

DATA = feeds(16, 32)


@pytest.fixture(scope="module")
def plan():
    return calibrant.quantize(mlp(), DATA, method="minmax", verify=False).plan


def test_differences_name_what_changed_and_nothing_else(plan):
    recipe = Recipe(method="minmax").rule("m_node", granularity="tensor")
    other = calibrant.quantize(mlp(), DATA, recipe=recipe, verify=False).plan
    assert plan.differences(other) == other.differences(plan) == ["m_node"]
    assert plan != other


def test_one_code_is_a_difference_and_a_reason_is_not(plan):
    first, *others = plan.layers
    codes = first.codes.copy()
    codes[0, 0] ^= 1
    assert plan.differences(replace(plan, layers=[replace(first, codes=codes), *others])) == [first.name]
    assert plan == replace(plan, layers=[replace(first, reason="another"), *others])


def test_a_changed_range_is_a_difference(plan):
    wider = calibrant.quantize(mlp(), [*DATA, {"x": 3 * DATA[0]["x"]}], method="minmax", verify=False).plan
    assert "x" in plan.differences(wider)


def test_plans_for_two_targets_are_not_equal():
    ours, theirs = (
        calibrant.quantize(mlp(), activations="none", target=target, verify=False)
        for target in ("onnxruntime", "tensorrt")
    )
    assert ours.model != theirs.model
    assert ours.plan != theirs.plan


def test_a_plan_is_frozen(plan):
    with pytest.raises(FrozenInstanceError):
        plan.target = "qnn"


def test_the_plan_holds_the_bias_codes_that_the_model_gets():
    result = calibrant.quantize(cnn(), feeds(8, 3, 12, 12), activations="uint8", verify=False)
    stored = [tensor.raw_data for tensor in result.model.graph.initializer]
    biased = [layer for layer in result.plan.layers if layer.integer_bias]
    assert len(biased) == 5
    for layer in biased:
        bias = layer.integer_bias
        assert bias.codes.tobytes() in stored
        assert np.all(np.abs(bias.codes * bias.scale - layer.bias) <= 0.51 * bias.scale)


def test_a_printed_plan_cannot_steer_a_terminal():
    model = mlp()
    model.graph.node[0].name = "first\x1b]0;title\x07"
    printed = str(calibrant.quantize(model, DATA, verify=False).plan)
    assert r"first\x1b]0;title\x07" in printed
