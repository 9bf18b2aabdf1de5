"""The chooser, on tables small enough to check by hand, and on models that need it."""

import numpy as np
import pytest

import calibrant
from calibrant import Recipe
from calibrant.core.algorithms.mixed_precision import (
    ActivationError,
    Choice,
    OptionTable,
    Precision,
    Unit,
    best_trade,
    shrunk_to,
    widening_choices,
)
from tests.support import build, cnn, feeds, normal, sqnr, token_feeds, transformer


def layer(name, time, weight_error=0.0):
    narrow = Precision("int4", {}, 256 * weight_error, 50, time)
    static = Precision("static", {}, weight_error, 100, rounds_activations=True)
    weights = Precision("weights", {}, weight_error, 100, time)
    return Unit(name, (name,), (narrow, static, weights, Precision("float", {}, 0, 400, time)), start=1)


def start(layers, *roundings):
    table = OptionTable(
        {unit.name: unit for unit in layers}, [ActivationError(error, frozenset(on)) for error, on in roundings]
    )
    return Choice.as_placed(table)


def names(choice):
    return {unit: choice.precision(unit).name for unit in choice.indices}


def test_the_most_error_for_the_time_goes_first():
    choice = start([layer("a", 0.5), layer("b", 0.01)], (4e-3, "a"), (1e-3, "b"))
    assert names(list(widening_choices(choice))[1]) == {"a": "static", "b": "weights"}


def test_both_ends_of_a_tensor_move_together():
    choice = start([layer(name, 0.05) for name in "abc"], (0.1, "ab"), (1e-4, "bc"))
    assert names(best_trade(choice)) == {"a": "weights", "b": "weights", "c": "static"}


def test_many_moves_that_each_gain_little_still_mend_a_collapse():
    layers = [layer(str(number), 0.04) for number in range(25)]
    assert best_trade(start(layers, *((0.02, [unit.name]) for unit in layers))).error == 0


def test_an_accurate_model_keeps_its_integer_kernels_however_cheap_a_move_is():
    assert names(best_trade(start([layer("a", 0)], (5e-4, "a")))) == {"a": "static"}


def test_the_ladder_keeps_within_a_size():
    choice = start([layer("a", 0.1, 1e-3), layer("b", 0.1, 1e-4)], (1e-3, "a"))
    *_, last = widening_choices(choice, most_size=500)
    assert (last.size, last.precision("a").name) == (500, "float")
    assert names(shrunk_to(choice, 160)) == {"a": "static", "b": "int4"}


@pytest.mark.parametrize(
    ("model", "data"),
    [(cnn(), lambda seed: feeds(8, 3, 12, 12, seed=seed)), (transformer(), lambda seed: token_feeds(seed=seed))],
    ids=["cnn", "transformer"],
)
def test_the_default_moves_nothing_in_a_sound_model(model, data):
    plan = calibrant.quantize(model, data(0), verify=False).plan
    assert not any(layer.mode.has_float_input for layer in plan.layers)


def spectrum_model():
    """A bank of filters, the logarithm of their power, and then ordinary layers."""
    angles = np.outer(np.arange(2, 18), np.arange(48))[:, None] * 2 * np.pi / 48
    text = """(float[N, 1, 400] x) => (float[N, 8, 23] y) {
        re = Conv <strides = [16]> (x, cosines) im = Conv <strides = [16]> (x, sines)
        rr = Mul(re, re) ii = Mul(im, im) power = Sum(rr, ii, floor) level = Log(power) centred = Add(level, ten)
        h = Conv(centred, w1) r = Relu(h) y = Conv(r, w2) }"""
    banks = {"cosines": np.cos(angles), "sines": np.sin(angles)}
    banks = {name: (bank * np.hanning(48) / 12).astype("f") for name, bank in banks.items()}
    return build(text, w1=(128, 16, 1), w2=(8, 128, 1), floor=np.float32(1e-9), ten=np.float32(10), **banks)


def notes(seed):
    random = np.random.default_rng(seed)
    waves = np.sin(random.uniform(0.3, 2, (16, 4, 1, 1)) * np.arange(400)) * random.uniform(0.01, 1, (16, 4, 1, 1))
    return [{"x": (wave + random.normal(0, 3e-4, wave.shape)).astype("f")} for wave in waves]


def test_the_layers_before_a_logarithm_are_spared_and_no_others():
    result = calibrant.quantize(spectrum_model(), notes(0), verify=False)
    assert [layer.mode.has_float_input for layer in result.plan.layers] == [True, True, False, False]
    uniform = calibrant.quantize(spectrum_model(), notes(0), recipe=Recipe(mixed_precision=False), verify=False)
    assert sqnr(spectrum_model(), result, notes(1)) > 25 > 15 > sqnr(spectrum_model(), uniform, notes(1))


def test_a_layer_is_judged_by_the_models_output_and_not_by_its_own():
    """Two equal layers round equally, but a later difference of large numbers magnifies only one of them."""
    half = normal(16, 32, scale=5)
    text = """(float[N, 32] x) => (float[N, 16] y) {
        a = MatMul(x, u) b = MatMul(x, v) a1, a2 = Split <axis = 1> (a) b1, b2 = Split <axis = 1> (b)
        small = Sub(a1, a2) large = Add(b1, b2) scaled = Mul(large, thousandth) y = Add(small, scaled) }"""
    weight = np.r_[half, half + normal(16, 32, seed=1, scale=0.02)].T
    model = build(text, u=weight, v=weight.copy(), thousandth=np.float32(1e-3))
    result = calibrant.quantize(model, feeds(64, 32), verify=False)
    assert [layer.mode for layer in result.plan.layers] == ["float", "static"]
