"""Budgets on accuracy and size, judged by running the model that comes out."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Recipe
from calibrant.evaluate.budget import parse_size
from calibrant.graph.jobs import gather
from calibrant.graph.jobs.search import first_passing
from calibrant.graph.planning import solver
from tests.support import build, correlated_rows, feeds, fragile, mlp, normal, session, sqnr, write_case

DATA = feeds(64, 32)
TEST = feeds(64, 32, seed=1)


def moved(result):
    return {layer.name for layer in result.plan.layers if "budget" in layer.reason}


@pytest.mark.parametrize(
    "settings", [{"activations": "uint8"}, {"method": "minmax"}, {"activations": "dynamic"}], ids=str
)
def test_a_budget_moves_only_the_layers_at_fault(settings):
    result = calibrant.quantize(fragile(), DATA, min_sqnr=27, **settings)
    assert (result.budget_met, moved(result), result.comparison.data) == (True, {"a_node", "m_node"}, "held-out")
    assert sqnr(fragile(), result, TEST) > 26.5
    assert calibrant.quantize(fragile(), plan=result.plan).model == result.model


def test_a_budget_that_holds_moves_nothing():
    result = calibrant.quantize(mlp(), DATA, min_sqnr=20)
    assert (result.budget_met, moved(result)) == (True, set())


def test_a_metric_is_held_to_its_drop_and_both_scores_are_shown():
    feed = feeds(500, 32, seed=2)[0]
    labels = session(fragile()).run(None, feed)[0].argmax(1)

    def accuracy(model):
        return np.mean(model.run(None, feed)[0].argmax(1) == labels)

    result = calibrant.quantize(fragile(), DATA, activations="uint8", metric=accuracy, max_drop=0.06)
    assert accuracy(session(result)) >= 0.94
    assert moved(result) == {"a_node", "m_node"}
    budget = result.to_dict()["budget"]
    assert (budget["float_score"], budget["quantized_score"]) == (1, accuracy(session(result)))
    with pytest.raises(CalibrantError, match="go together"):
        calibrant.quantize(fragile(), DATA, metric=accuracy)


@pytest.mark.parametrize("labelled", [False, True])
def test_max_drop_bounds_the_agreement_or_the_metric(labelled, cli, tmp_path):
    model = mlp()
    rows = normal(1536, 32)
    answers = session(model).run(None, {"x": rows})[0].argmax(1)
    case = write_case(tmp_path, model, [{"x": part} for part in np.split(rows, 24)])
    np.save(tmp_path / "labels.npy", answers)
    labels = ["--labels", tmp_path / "labels.npy"] if labelled else []

    def kept(*budget):
        run = cli("quantize", case.model, "--data", case.data, "-o", case.out, "--weights", "int4", *labels, *budget)
        assert run.status == 0, run.err
        return np.mean(session(case.out).run(None, {"x": rows})[0].argmax(1) == answers)

    assert kept("--max-drop", 0.03) > 0.96 > kept()


def test_samples_that_steered_the_search_are_not_called_held_out():
    """The evaluation data is fainter than the calibration data, so what passes there fails here."""
    faint = [{"x": feed["x"] / 20} for feed in TEST]
    model = build("(float[N, 32] x) => (float[N, 8] y) { a = MatMul(x, u) y = MatMul(a, v) }", u=(32, 32), v=(32, 8))
    result = calibrant.quantize(model, DATA, activations="uint8", eval_data=faint, min_sqnr=28)
    assert (result.budget_met, result.comparison.data) == (True, "tuning")
    assert sqnr(model, result, faint) >= 28


def test_a_budget_out_of_reach_exits_1(cli, tmp_path):
    case = write_case(tmp_path, mlp(), feeds(16, 32))
    run = cli("quantize", case.model, "--data", case.data, "-o", case.out, "--min-sqnr", 120)
    assert (run.status, "BUDGET NOT MET" in run.err) == (1, True)


def test_a_budget_is_not_met_by_what_has_no_sqnr():
    text = "(float[N, 32] x) => (int64[N] y) { a = MatMul(x, w) y = ArgMax <axis = 1, keepdims = 0> (a) }"
    with pytest.raises(CalibrantError, match="--max-drop"):
        calibrant.quantize(build(text, w=(32, 50)), DATA, min_sqnr=10)


@pytest.mark.parametrize("budget", [{}, {"min_sqnr": 45}, {"max_size": 1000}], ids=str)
def test_no_budget_overrides_a_rule(budget):
    recipe = Recipe().rule("m_node", weights="int4").rule("s_node", activations="uint8")
    layers = {layer.name: layer for layer in calibrant.quantize(fragile(), DATA, recipe=recipe, **budget).plan.layers}
    assert (layers["m_node"].grid.scheme.dtype, layers["s_node"].mode) == ("int4", "static")


def test_each_layer_is_solved_once_for_each_form_that_it_takes(monkeypatch):
    solved = []
    solve = solver.solve_layer
    monkeypatch.setattr(
        solver, "solve_layer", lambda *given: (solved.append((given[1].name, given[1].mode)), solve(*given))[1]
    )
    calibrant.quantize(fragile(), DATA, method="minmax", min_sqnr=40)
    assert len(solved) == len(set(solved)) > 6


def wide():
    """Its last layer adds only a hundredth to the output, and is as large as the first."""
    text = """(float[N, 256] x) => (float[N, 256] y) {
        a = MatMul(x, main) t = Tanh(x) b = MatMul(t, side) y = Add(a, b) }"""
    return build(text, main=(256, 256), side=normal(256, 256, seed=5, scale=1 / 1600))


def test_max_size_narrows_the_layers_that_matter_least(tmp_path):
    data = [{"x": correlated_rows(64, 256, seed)} for seed in range(12)]
    result = calibrant.quantize(wide(), data, max_size="110kB")
    result.save(tmp_path / "q.onnx")
    assert result.budget_met
    assert (tmp_path / "q.onnx").stat().st_size <= 110_000
    assert [layer.grid.scheme.dtype for layer in result.plan.layers] == ["int8", "int4"]
    assert "GPTQ" in result.plan.layers[1].reason


def test_a_size_that_holds_changes_nothing_and_one_out_of_reach_is_said():
    data = feeds(64, 256)
    assert calibrant.quantize(wide(), data, max_size="1 MiB").model == calibrant.quantize(wide(), data).model
    with pytest.warns(CalibrantWarning, match="BUDGET NOT MET.*at most 5,000 bytes"):
        assert calibrant.quantize(wide(), data, max_size=5000).budget_met is False


def test_sizes_as_people_write_them():
    assert list(map(parse_size, ["92MB", "1.5 GiB", "300k", 1e6, "12"])) == [92e6, 1.5 * 2**30, 3e5, 1e6, 12]
    for bad in ("92 megs", "-1", 0, "1,5GB"):
        with pytest.raises(CalibrantError, match="92MB"):
            parse_size(bad)


@given(st.integers(0, 5), st.integers(0, 40), st.integers(0, 50))
def test_the_search_finds_the_smallest_count(least, more, enough):
    most = least + more
    assert first_passing(lambda count: count >= enough, least, most) == min(max(enough, least), most)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_budget_finer_than_the_samples_is_inconclusive_and_does_not_run_to_float(labelled, cli, tmp_path):
    case = write_case(tmp_path, mlp(), feeds(8, 32))
    np.save(tmp_path / "y.npy", np.concatenate([session(mlp()).run(None, feed)[0].argmax(1) for feed in feeds(8, 32)]))
    labels = ["--labels", tmp_path / "y.npy"] * labelled
    run = cli("quantize", case.model, "--data", case.data, "-o", case.out, "--max-drop", 0.005, "--json", *labels)
    said = json.loads(run.out)
    assert (run.status, said["verdict"], said["budget_met"], said["budget"]["undecided"]) == (
        1,
        "inconclusive",
        False,
        True,
    )
    assert any(kernel["integer"] for kernel in said["kernels"])
    assert 200 <= said["findings"][0]["samples_needed"] <= 5000


def test_a_budget_is_met_by_the_interval_and_not_by_the_figure():
    plain = calibrant.quantize(mlp(), feeds(8, 32)).to_dict()
    between = (plain["sqnr_interval"][0] + plain["sqnr_db"]) / 2
    result = calibrant.quantize(mlp(), feeds(8, 32), min_sqnr=between)
    assert (result.budget_met, bool(moved(result))) == (True, True)
    assert result.to_dict()["sqnr_interval"][0] >= between


def test_a_fine_budget_gets_more_held_out_samples():
    result = calibrant.quantize(mlp(), feeds(64, 32, count=60), max_drop=0.03)
    assert (result.budget_met, result.comparison.samples) == (True, 20 * 64)


def test_max_drop_also_holds_the_outputs_that_the_task_does_not_read():
    model = fragile()
    model.graph.node.append(onnx.helper.make_node("MatMul", ["x", "head"], ["logits"], "head_node"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 5), "head"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", 5]))
    result = calibrant.quantize(model, DATA, method="minmax", max_drop=0.05)
    assert (result.comparison.task.name, result.budget_met) == ("classification", True)
    assert sqnr(model, result, TEST) > 20


def test_samples_that_set_the_ranges_meet_no_budget():
    assert calibrant.quantize(mlp(), DATA, eval_data=DATA, min_sqnr=20).budget_met is False


def test_the_mix_that_a_budget_ends_on_is_solved_afresh():
    """Codes from the first walk would make up for the errors of layers that have since been widened."""
    data, test = feeds(64, 32), feeds(64, 32, seed=50)
    sqnr_of_4_bits = calibrant.quantize(mlp(), data, eval_data=test, weights="int4").comparison.sqnr_db
    walks = []
    with pytest.MonkeyPatch.context() as patch:
        walk = gather.walk
        patch.setattr(
            gather,
            "walk",
            lambda model, layers, batches: walks.append({each.name for each in layers}) or walk(model, layers, batches),
        )
        result = calibrant.quantize(mlp(), data, eval_data=test, weights="int4", min_sqnr=sqnr_of_4_bits + 1)
    narrow = {layer.name for layer in result.plan.layers if layer.grid and layer.grid.scheme.dtype == "int4"}
    assert walks[-1] == narrow < walks[0]
