import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest

import calibrant
from tests.support import cnn, feeds, initializers, session, sqnr, strict_json


def test_help_loads_nothing_heavy():
    code = "import sys; from calibrant.cli import main; main(['quantize', '--help']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split())
    assert "cyclopts" in loaded
    assert not loaded & {"numpy", "numba", "onnx", "onnxruntime", "torch"}


def test_quantize_prints_a_table_or_json(cli, case):
    command = "quantize", case.model, "--data", case.data, "-o", case.out
    table = cli(*command)
    assert (table.status, "3 of 3 weighted nodes on integer kernels (observed)" in table.out) == (0, True)
    document = strict_json(cli(*command, "--json").out)
    held_out = [feeds(16, 32)[index] for index in (3, 6, 8, 11)]
    assert document["outputs"][0]["sqnr_db"] == pytest.approx(sqnr(case.model, case.out, held_out), abs=0.01)
    assert (document["data"], document["float_bytes"]) == ("held-out", case.model.stat().st_size)
    assert strict_json(cli("compare", case.model, case.out, "--data", case.data, "--json").out)["samples"] == 192


@pytest.mark.parametrize(("size", "status"), [("1MB", 0), ("100B", 1), ("large", 2)])
def test_a_missed_size_ends_with_status_1(cli, case, size, status):
    assert cli("quantize", case.model, "--data", case.data, "-o", case.out, "--max-size", size).status == status


def test_quantize_takes_a_task_and_a_drop(cli, case):
    command = "quantize", case.model, "--data", case.data, "-o", case.out, "--json"
    document = strict_json(cli(*command, "--task", "regression", "--max-drop", 0.9).out)
    assert (document["task"]["name"], document["budget_met"]) == ("regression", True)


def test_compare_takes_a_task_and_labels(cli, case):
    cli("quantize", case.model, "--data", case.data, "-o", case.out, "--no-verify")
    labels = np.concatenate([session(case.model).run(None, feed)[0].argmax(1) for feed in feeds(16, 32)])
    np.save(case.folder / "labels.npy", labels)
    command = "compare", case.model, case.out, "--data", case.data, "--json", "--task"
    task = strict_json(cli(*command, "classification", "--labels", case.folder / "labels.npy").out)["task"]
    assert (task["name"], task["float"], task["quantized"]) == ("classification", 1, task["agreement"])
    assert strict_json(cli(*command, "regression").out)["task"]["name"] == "regression"


@pytest.mark.parametrize("command", ["quantize", "compare"])
def test_a_report_can_leave_out_the_samples(cli, case, command):
    cli("quantize", case.model, "--data", case.data, "-o", case.out, "--no-verify")
    report = case.folder / "report.html"
    files = ["-o", case.out] if command == "quantize" else [case.out]
    for flags, shown in ([], True), (["--no-report-samples"], False):
        cli(command, case.model, *files, "--data", case.data, "--report", report, *flags)
        assert (".npz" in report.read_text()) == shown


def test_progress_shows_on_a_terminal_only(cli, case):
    command = ["quantize", case.model, "--data", case.data, "-o", case.out]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["calibrant", *command], stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):
        while True:
            shown += os.read(ours, 4096)
    assert (process.wait(), b"Observing" in shown, "Observing" in cli(*command).err) == (0, True, False)


def test_inspect_reads_every_kind_of_file(cli, case):
    stats, plan, cache = (case.folder / name for name in ("s.calib", "p.plan", "c.cache"))
    cli("calibrate", case.model, "--data", case.data, "-o", stats)
    cli("quantize", case.model, "--stats", stats, "-o", case.out, "--save-plan", plan)
    cli("export", stats, "--format", "tensorrt", "-o", cache)
    for file, kind, word in (
        (stats, "statistics", "logits"),
        (plan, "plan", "m_node"),
        (cache, "tensorrt cache", "TRT-"),
        (case.out, "model", "w1"),
    ):
        assert strict_json(cli("inspect", file, "--json").out)["kind"] == kind
        assert word in cli("inspect", file).out
    inputs = strict_json(cli("inspect", stats, "--json").out)["tensors"][-1]
    assert (inputs["name"], inputs["max"]) == ("x", max(feed["x"].max() for feed in feeds(16, 32)))


def test_export_names_the_chosen_algorithm(cli, case):
    stats = case.folder / "s.calib"
    cli("calibrate", case.model, "--data", case.data, "-o", stats)
    headers = {"entropy": "1", "entropy2": "TRT-100300-EntropyCalibration2", "minmax": "TRT-100300-MinMaxCalibration"}
    for algorithm, header in headers.items():
        cli(
            "export", stats, "--format", "tensorrt", "--algorithm", algorithm, "--trt-version", "10.3.0", "-o", case.out
        )
        assert case.out.read_text().splitlines()[0] == header


@pytest.fixture
def checked(cli, tmp_path):
    model = calibrant.quantize(cnn(), feeds(8, 3, 12, 12), verify=False).model
    onnx.save(model, tmp_path / "q.onnx")
    command = "check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens"
    assert [cli(*command, *extra).status for extra in ([], ["--update"], [])] == [2, 0, 0]
    return model, command


@pytest.mark.parametrize(("name", "change"), [("w4_quantized", -100), ("r2_scale", 1e-4), ("x_zero_point", 2)])
def test_check_fails_when_a_value_changes(cli, checked, name, change):
    model, command = checked
    values = initializers(model)[name].copy()
    values.flat[values.argmax()] += change
    next(t for t in model.graph.initializer if t.name == name).CopyFrom(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, command[1])
    run = cli(*command)
    assert (run.status, run.out.startswith(f"FAILED\n- {name.split('_')[0]}"), "worst" in run.out) == (1, True, True)


def test_check_fails_on_missing_and_extra_tensors(cli, checked):
    _, command = checked
    (command[3] / "x.json").rename(command[3] / "gone.json")
    assert cli(*command).out.splitlines()[1:] == ["- x: has no golden", "- gone.json: no such tensor in the model"]
    assert [cli(*command, *extra).status for extra in (["--update"], [])] == [0, 0]


def test_golden_names_neither_escape_nor_collide(cli, tmp_path):
    model = cnn()
    names = dict(
        zip(["r1", "p", "r2", "c3", "r3", "c4"], ["../up", "a/b", "a_b", "A_B", "a%2Fb", "n" * 400], strict=True)
    )
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    calibrant.quantize(model, feeds(8, 3, 12, 12), verify=False).save(tmp_path / "q.onnx")
    count = int(cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens", "--update").out.split()[0])
    assert len({file.name.lower() for file in (tmp_path / "goldens").iterdir()}) == count
    assert sorted(file.name for file in tmp_path.iterdir()) == ["goldens", "q.onnx"]
    assert cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens").status == 0


def test_the_demo(cli, download):
    download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json")
    run = cli("demo")
    assert (run.status, "36 of 36 weighted nodes on integer kernels" in run.out) == (0, True)
