"""The verdict comes first and has consequences, and the result ends with what to do."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from tests.evaluate.tasks.judging import judge, noisy
from tests.support import build, feeds, fragile, mlp, normal, session, write_case


def first_and_last(text):
    lines = [line.split(maxsplit=1) for line in str(text).splitlines()]
    assert (lines[0][0], lines[-1][0]) == ("verdict", "next")
    return lines[0][1], lines[-1][1]


def test_a_hundred_samples_earn_close_and_the_last_line_loads_the_model(cli, tmp_path):
    import onnxruntime

    case = write_case(tmp_path, mlp(width=256), feeds(4, 256, count=25))
    verdict, advice = first_and_last(cli("quantize", case.model, "--data", case.data, "-o", case.out).out)
    assert verdict.startswith("close to float")
    if "slower" not in verdict:
        assert eval(advice.removeprefix("Ship it. Load it with "), {"onnxruntime": onnxruntime}).get_inputs()


def test_the_samples_that_are_asked_for_settle_it():
    result = calibrant.quantize(mlp(), feeds(16, 32), eval_data=feeds(3, 32, count=1, seed=1))
    verdict, advice = first_and_last(result)
    assert (result.comparison.verdict, verdict) == ("inconclusive", "inconclusive: 3 samples are too few to tell")
    needed = int(re.fullmatch(r"Give about \d+ more samples: (\d+) to verify on, with --eval-data.", advice)[1])
    assert calibrant.compare(mlp(), result, feeds(1, 32, count=needed, seed=1)).verdict == "close"


def test_samples_that_set_the_ranges_or_are_repeated_earn_nothing():
    data = feeds(16, 32)
    result = calibrant.quantize(mlp(), data, eval_data=data)
    assert (result.comparison.verdict, result.comparison.data) == ("inconclusive", "calibration")
    assert calibrant.compare(mlp(), result, feeds(1, 32, count=1, seed=1) * 100).verdict == "inconclusive"
    assert calibrant.quantize(mlp(), data, verify=False).comparison.verdict == "not measured"


def test_a_collapse_exits_1_keeps_the_earlier_outputs_and_names_a_flag_that_mends_it(cli, tmp_path):
    case = write_case(tmp_path, fragile(), feeds(64, 32))
    plan = tmp_path / "model.plan"
    command = "quantize", case.model, "--data", case.data, "-o", case.out, "--method", "minmax", "--save-plan", plan
    first = cli(*command)
    verdict, advice = first_and_last(first.out)
    assert (first.status, verdict.startswith("collapsed: output 'y'"), case.out.exists()) == (1, True, True)

    mended = cli(*command, *shlex.split(re.search(r"--[\w-]+ \d+", advice)[0]))
    assert (mended.status, mended.out.split()[1]) == (0, "close")
    good = case.out.read_bytes(), plan.read_bytes()
    again = cli(*command, "--json")
    assert (again.status, (case.out.read_bytes(), plan.read_bytes())) == (1, good)
    assert json.loads(again.out)["output"] == str(tmp_path / "out.collapsed.onnx")
    assert cli("compare", case.model, tmp_path / "out.collapsed.onnx", "--data", case.data).status == 1


def test_a_collapsed_folder_goes_beside_the_earlier_one_and_its_card_opens_with_the_verdict(tmp_path):
    (tmp_path / "float").mkdir()
    onnx.save(fragile(), tmp_path / "float/model.onnx")
    calibrant.quantize(tmp_path / "float", feeds(64, 32), output=tmp_path / "v1.0")
    result = calibrant.quantize(tmp_path / "float", feeds(64, 32), method="minmax")
    with pytest.warns(CalibrantWarning, match="kept as it was"):
        assert result.save(tmp_path / "v1.0") == tmp_path / "v1.0.collapsed"
    cards = [(tmp_path / name / "README.md").read_text() for name in ("v1.0", "v1.0.collapsed")]
    assert [re.search(r"(?i)verdict\W+(\w+)", card)[1] for card in cards] == ["close", "collapsed"]


def test_a_model_that_is_hardly_smaller_says_so():
    with pytest.warns(CalibrantWarning, match="HARDLY SMALLER"):
        result = calibrant.quantize(mlp(width=512), feeds(16, 512), exclude="a_node")
    assert "hardly smaller" in first_and_last(result)[0]


def test_a_good_models_report_offers_no_layer_to_exclude(tmp_path):
    calibrant.quantize(mlp(), feeds(16, 32)).report(tmp_path / "r.html")
    assert "--exclude" not in (tmp_path / "r.html").read_text()


def test_a_layer_that_is_named_like_a_kind_of_operator_is_offered_by_its_output(tmp_path):
    model = fragile()
    model.graph.node[2].name = "MatMul"
    calibrant.quantize(model, feeds(64, 32), method="minmax").report(tmp_path / "r.html")
    assert re.findall(r"--exclude (\w+)", (tmp_path / "r.html").read_text())[0] == "m"


def test_a_model_with_noise_of_its_own_is_not_measured_unless_it_is_far_worse():
    def model(gain):
        text = "(float[N, 32] x) => (float[N, 8] y) { m = MatMul(x, w) n = RandomNormalLike(m) y = Add(m, n) }"
        return build(text, w=gain * normal(32, 8, scale=0.4))

    assert calibrant.compare(model(1), model(1), feeds(16, 32)).verdict == "not measured"
    assert calibrant.compare(model(1), model(-3), feeds(16, 32)).verdict == "collapsed"


@pytest.mark.parametrize(("error", "verdict"), [(0.42, "close"), (0.75, "different"), (1.6, "collapsed")])
def test_a_language_model_is_judged_by_divergence_and_perplexity(error, verdict):
    """The text is drawn from the float model, so that the perplexity rises by about the divergence."""
    random = np.random.default_rng(0)
    logits = 1.5 * normal(16, 256, 200)
    drawn = (logits + random.gumbel(size=logits.shape)).argmax(2)
    feed = {"input_ids": np.roll(drawn, 1, axis=1)}
    accuracy = judge({"logits": logits}, {"logits": noisy(logits, error)}, feed=feed)
    assert (accuracy.task.name, accuracy.verdict) == ("language-modelling", verdict)
    assert accuracy.outputs[0].perplexity_ratio > 1.05


@pytest.mark.parametrize(("drop", "verdict"), [(0.1, "close"), (0.3, "different"), (0.6, "collapsed")])
def test_a_rise_of_the_perplexity_counts_where_the_divergence_is_small(drop, verdict):
    """Only the text's own tokens, which are unlikely ones, lose probability."""
    tokens = np.random.default_rng(0).integers(0, 200, (16, 256))
    logits = 5 * normal(16, 256, 200)
    lowered = logits - drop * np.eye(200, dtype="f")[np.roll(tokens, -1, axis=1)]
    accuracy = judge({"logits": logits}, {"logits": lowered}, feed={"input_ids": tokens}, task="language-modelling")
    assert (accuracy.outputs[0].kl_divergence < 0.01, accuracy.verdict) == (True, verdict)


def test_labels_on_which_the_float_model_fails_lower_the_verdict():
    text = "(float[N, 32] x) => (float[N, 1] y) { m = MatMul(x, w) y = Add(m, b) }"
    model = build(text, w=(32, 1), b=np.float32([50]))
    rows = normal(64, 32)
    right = session(model).run(None, {"x": rows})[0][:, 0]
    assert calibrant.compare(model, model, rows, labels=right).verdict == "close"
    with pytest.warns(CalibrantWarning, match="labels or the preprocessing are wrong"):
        assert calibrant.compare(model, model, rows, labels=right / 1000).verdict == "not measured"


@pytest.mark.parametrize(("names", "is_refused"), [("x{}", True), ("LABEL_{}", False)])
def test_class_names_that_the_model_does_not_know_are_refused_before_the_work(names, is_refused, monkeypatch):
    model = mlp()
    model.metadata_props.add(key="id2label", value=json.dumps({index: names.format(index) for index in range(10)}))
    monkeypatch.setattr("calibrant.graph.jobs.job.gather", lambda *_, **__: 1 / 0)
    with pytest.raises(CalibrantError if is_refused else ZeroDivisionError, match=r"'a' is none of them|division"):
        calibrant.quantize(model, normal(100, 32), labels=list("abcdefghij") * 10)


def test_the_advice_for_lost_answers_is_a_budget_on_those():
    text = "(float[N, 8] x) => (float[N, 8] logits) { logits = MatMul(x, w) }"
    weights = np.eye(8, dtype="f")
    models = build(text, w=weights), build(text, w=noisy(weights, 0.2))
    assert "--max-drop 0.1." in calibrant.compare(*models, feeds(50, 8, count=4)).to_dict()["next"]
