"""The walk, which solves weights below 8 bits."""

import numpy as np
import pytest

import calibrant
from calibrant import CalibrantWarning, Recipe
from calibrant.flow import walk
from calibrant.flow.gram import Pair
from calibrant.flow.spill import Activations, Store
from calibrant.graph.jobs import gather
from tests.support import build, correlated_rows, feeds, normal, sqnr

DATA = [{"x": correlated_rows(256, 32, seed)} for seed in range(8)]
TEST = [{"x": correlated_rows(256, 32, seed=50)}]


def deep(residual=False, depth=8):
    nodes = ""
    for i in range(depth):
        nodes += f"t{i} = Tanh(h{i}) m{i} = MatMul(t{i}, w{i}) "
        nodes += f"h{i + 1} = Add(m{i}, h{i}) " if residual else f"h{i + 1} = Identity(m{i}) "
    text = f"(float[N, 32] x) => (float[N, 32] h{depth}) {{ h0 = Identity(x) {nodes} }}"
    return build(text, **{f"w{i}": (32, 32) for i in range(depth)})


def int4(model, data, **options):
    return calibrant.quantize(model, data, weights="int4", block_size=32, verify=False, **options)


def test_activations_beyond_the_budget_go_to_disk_and_change_nothing(monkeypatch):
    in_memory = int4(deep(residual=True), DATA)
    saved = []
    save = np.save
    monkeypatch.setattr(np, "save", lambda path, array: (saved.append(path), save(path, array)))
    monkeypatch.setattr(walk, "MEMORY_BUDGET", 100_000)
    assert int4(deep(residual=True), DATA).model == in_memory.model
    assert saved
    assert not any(path.exists() for path in saved)


def test_what_is_no_longer_live_gives_its_room_back(tmp_path):
    live = Activations(Store(tmp_path, memory_budget=400), {})
    live.advance({"a": normal(100), "b": normal(100, seed=1)}, kept={"a", "b"})
    assert len(list(tmp_path.iterdir())) == 1
    np.testing.assert_array_equal(live["b"], normal(100, seed=1))
    live.advance({"c": normal(100)}, kept={"c"})
    assert (list(live), list(tmp_path.iterdir())) == (["c"], [])


@pytest.mark.parametrize("residual", [False, True])
def test_later_layers_make_up_for_earlier_ones(residual, monkeypatch):
    model = deep(residual)
    compensated = sqnr(model, int4(model, DATA), TEST, optimize=False)
    monkeypatch.setattr(walk, "Pair", lambda exact, rounded: Pair(rounded, rounded))
    assert compensated > sqnr(model, int4(model, DATA), TEST, optimize=False) + 1


def test_a_layer_that_no_data_reaches_is_named():
    text = """(float[N, 32] x) => (float[N, 32] y, float[M, 32] z) {
        y = MatMul(x, w) none = Slice(y, zero, zero) z = MatMul(none, v) }"""
    model = build(text, w=(32, 32), v=(32, 32), zero=np.array([0]))
    with pytest.warns(CalibrantWarning, match="no input to 'z_node', so those weights are rounded to nearest"):
        plan = int4(model, DATA).plan
    assert ["GPTQ" in layer.reason for layer in plan.layers] == [True, False]


@pytest.mark.parametrize("source", ["data", "statistics and data"])
def test_a_walked_layer_takes_nothing_from_a_static_one_that_shares_its_input(source):
    sizes = np.geomspace(0.02, 20, 32, dtype="f")
    text = """(float[N, 32] x) => (float[N, 32] y, float[N, 32] z) {
        n = LayerNormalization(x, sizes) y = MatMul(n, w) z = MatMul(n, v) }"""
    model = build(text, sizes=sizes, w=normal(32, 32) / sizes[:, None], v=normal(32, 32, seed=1) / sizes[:, None])
    data = feeds(4096, 32, count=4)
    stats = calibrant.calibrate(model, data) if source != "data" else None
    recipe = Recipe().rule("y_node", weights="int4", block_size=16)
    result = calibrant.quantize(model, data, stats=stats, recipe=recipe, verify=False)

    assert result.stats["n"].count == 4 * 4096 * 32
    assert "GPTQ" in result.plan.layers[0].reason
    assert sqnr(model, result, feeds(64, 32, seed=1)) > 15
    del model.graph.output[0]
    only_static = result.model
    del only_static.graph.output[0]
    assert sqnr(model, only_static, feeds(64, 32, seed=1)) > 30


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_walk_takes_as_many_tokens_as_it_needs(dtype, monkeypatch):
    text = f"({dtype}[N, T] input_ids) => (float[N, T, 32] y) {{ e = Gather(table, input_ids) y = MatMul(e, w) }}"
    batches = iter(np.random.default_rng(0).integers(0, 100, (40, 2, 512)).astype(dtype))
    walked = []
    monkeypatch.setattr(gather, "walk", lambda model, layers, batches: walked.extend(batches) or [])
    int4(build(text, table=(100, 32), w=(32, 32)), batches)
    positions = [batch.record.position for batch in walked]
    assert (len(positions), max(positions) > 30) == (8192 // 1024, True)
