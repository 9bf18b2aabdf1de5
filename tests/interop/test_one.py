import json
import threading

import h5py
import numpy as np
import pytest

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.backends.onnx.observe import OnnxObserver
from calibrant.interop import one
from calibrant.interop.one.modes import MODES
from tests.support import build, cnn, feeds, mlp, outside_script

DATA = feeds(1, 3, 12, 12, count=40)


def cases_of(shared, mode):
    return [case for case in json.loads((shared / "one/cases.json").read_text())["cases"] if case["mode"] == mode]


def dump(shared, case, folder):
    data, config = (case[key] and shared / "one" / case[key] for key in ("inputs", "config"))
    path = folder / f"{case['model']}.{case['granularity']}.{case['dtype']}.{MODES[case['mode']].suffix}"
    model = shared / "one/cases" / case["model"] / "model.onnx"
    one.run(
        model, case["mode"], granularity=case["granularity"], dtype=case["dtype"], data=data, config=config, output=path
    )
    return path, f"{case['model']} {case['granularity']} {case['dtype']}"


@pytest.mark.parametrize("mode", MODES)
def test_goldens_by_the_outside_check(shared, cli, mode):
    check = outside_script(shared / "one/check.py")

    def in_process(command, **_):
        run = cli(*command[1:])
        return type("Run", (), {"returncode": run.status, "stderr": run.err})

    check.subprocess = type("InProcess", (), {"run": in_process})
    assert [(case["model"], fault) for case in cases_of(shared, mode) if (fault := check.fault(case))] == []


@pytest.mark.parametrize("mode", MODES)
def test_compare_agrees_and_fails_when_a_value_is_wrong(shared, cli, tmp_path, mode):
    cases = cases_of(shared, mode)
    paths, triples = zip(*(dump(shared, case, tmp_path) for case in cases), strict=True)
    command = (
        "one",
        "compare",
        "--test_param",
        " ".join(triples),
        "--bin_dir",
        tmp_path,
        "--source_dir",
        shared / "one",
        "--mode",
        mode,
    )
    run = cli(*command)
    assert (run.status, run.out) == (0, "")
    with h5py.File(paths[0], "r+") as file:
        for name in cases[0]["tensors"]:
            field = next(
                file[name][key]
                for key in ("max", "scale", "weights")
                if key in file[name] and ("fake" not in mode or key == "weights")
            )
            field[...] = field[()] * 1.001
    with h5py.File(paths[1], "r+") as file:
        del file[cases[1]["tensors"][0]]
    run = cli(*command)
    assert (run.status, run.out.splitlines()[:2]) == (1, ["FAILED", "- " + triples[0].replace(" ", ".")])
    assert (run.out.count("the worst, at"), run.out.count("missing from the dump")) == (len(cases[0]["tensors"]), 1)


def test_comparing_nothing_fails(shared, tmp_path):
    _, triple = dump(shared, cases_of(shared, "quantization")[0], tmp_path)
    for folders in ((tmp_path, tmp_path), (shared, shared / "one")):
        assert "nothing was compared" in str(one.compare(triple, *folders, "quantization"))
    with pytest.raises(CalibrantError, match="triples"):
        one.compare("", tmp_path, tmp_path, "quantization")


def test_the_python_comparisons(tmp_path, capsys):
    (tmp_path / "t.json").write_text('{"weights": [1, 2], "min": -1, "max": 1, "scale": 1e-7, "zero_point": 0}')
    good = {"weights": np.array([1, 2]), "min": [-1.0], "max": [1.0], "scale": [1e-7, 1e-7], "zero_point": [0, 1]}
    wrong = {
        one.compare_fake_quantization: {"weights": np.array([1.0, 2.1])},
        one.compare_record_minmax: {"min": [np.nan]},
    }
    for function, change in (wrong | {one.compare_quantization: {"scale": [1e-7, 2e-7]}}).items():
        assert [function(good, "t", tmp_path), function(good | change, "t", tmp_path), function({}, "t", tmp_path)] == [
            True,
            False,
            False,
        ]
    assert "at [1], is 2e-07" in capsys.readouterr().out


def test_ranges_from_ones_hdf5_layout_and_raw_files(tmp_path):
    (tmp_path / "raw").mkdir()
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, feed in enumerate(DATA):
            file[f"value/{index}/0"] = feed["x"]
            feed["x"].tofile(tmp_path / "raw" / str(index))
    peaks = np.array([feed["x"].max() for feed in DATA])
    recorded = one.run(cnn(1), "record_minmax", data=tmp_path / "in.h5", max_percentile=80)
    assert recorded["x"]["max"] == pytest.approx(np.percentile(peaks, 80))
    averaged = one.run(cnn(1), "record_minmax", data=tmp_path / "raw", data_format="dir", mode="moving_average")
    assert averaged["x"]["max"] == pytest.approx(
        0.81 * peaks[:16].max() + 0.09 * peaks[16:32].max() + 0.1 * peaks[32:].max()
    )


def test_a_list_names_raw_files(tmp_path):
    for index, feed in enumerate(DATA[:3]):
        feed["x"].tofile(tmp_path / str(index))
    (tmp_path / "list.txt").write_text(f" {tmp_path / '0'}\n\n{tmp_path / '2'}\n")
    recorded = one.run(cnn(1), "record_minmax", data=tmp_path / "list.txt", data_format="list", max_percentile=50)
    assert recorded["x"]["max"] == pytest.approx((DATA[0]["x"].max() + DATA[2]["x"].max()) / 2)
    (tmp_path / "2").write_bytes(b"short")
    with pytest.raises(CalibrantError, match="has 5 bytes"):
        one.run(cnn(1), "record_minmax", data=tmp_path / "list.txt", data_format="list")


def test_a_dump_does_not_replace_its_data(tmp_path):
    file = tmp_path / "sample"
    DATA[0]["x"].tofile(file)
    (tmp_path / "list.txt").write_text(str(file))
    for data, data_format in ((Data(file), None), (tmp_path, "dir"), (tmp_path / "list.txt", "list")):
        with pytest.raises(CalibrantError, match="would overwrite"):
            one.run(cnn(1), "record_minmax", data=data, data_format=data_format, output=file)


def test_parallel_recording_is_parallel_and_the_same(monkeypatch):
    serial = one.run(cnn(), "record_minmax", data=DATA)
    barrier, observe = threading.Barrier(4, timeout=60), OnnxObserver.observe
    monkeypatch.setattr(
        OnnxObserver,
        "observe",
        lambda self, batch, stats: (batch.record.position < 4 and barrier.wait(), observe(self, batch, stats)),
    )
    np.testing.assert_equal(one.run(cnn(), "parallel_record_minmax", data=DATA), serial)


def test_a_mixed_model_of_several_layers(tmp_path):
    layers = [{"names": ["absent"], "alternate": {"new": ["r", "b"]}, "dtype": "int16", "granularity": "channel"}]
    (tmp_path / "q.json").write_text(json.dumps({"default_quantization_dtype": "uint8", "layers": layers}))
    tensors = one.run(mlp(), "mixed_quantization", data=feeds(1, 32), config=tmp_path / "q.json")
    assert {name for name in tensors if name.endswith("_Quantize")} == {"x_Quantize", "b_Quantize"}
    assert [tensors[name]["weights"].dtype for name in ("w1", "b1", "w2", "b2", "w3", "b3")] == [
        "i2",
        "i8",
        "i2",
        "i8",
        "u1",
        "i4",
    ]
    np.testing.assert_allclose(tensors["b2"]["scale"], tensors["r"]["scale"] * tensors["w2"]["scale"])
    assert (tensors["t"]["scale"], tensors["t"]["zero_point"], tensors["a"]) == (2 / 256, 128, {})
    (tmp_path / "q.json").write_text(
        json.dumps({"layers": [{"name": "logit", "dtype": "int16", "granularity": "channel"}]})
    )
    with pytest.raises(CalibrantError, match="Did you mean 'logits'"):
        one.run(mlp(), "mixed_quantization", data=feeds(1, 32), config=tmp_path / "q.json")


INT16 = {"dtype": "int16", "granularity": "channel"}


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        ([], "expected an object"),
        ({}, "layers: Field required"),
        ({"layers": [{"name": "r", "dtype": "int16"}]}, "granularity: Field required"),
        ({"layers": [INT16]}, "needs a 'name'"),
        ({"layers": [INT16 | {"names": "r"}]}, "names: Input should be a valid list"),
        ({"layers": [INT16 | {"names": ["r", "r"]}]}, "listed twice"),
        ({"layers": [INT16 | {"name": "r", "alternate": {"new": ["b"]}}]}, "several alternatives"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, document, problem):
    (tmp_path / "q.json").write_text(json.dumps(document))
    with pytest.raises(CalibrantError, match=rf"q\.json is not valid: .*{problem}"):
        one.run(mlp(), "mixed_fake_quantization", config=tmp_path / "q.json")


def test_a_configs_keys_may_have_any_case_and_unknown_ones_are_named(tmp_path):
    document = {"Layers ": [{"NAME": "r", "Dtype": "INT16", "granularity": "Channel"}], "default_dtype": "int16"}
    (tmp_path / "q.json").write_text(json.dumps(document))
    with pytest.warns(CalibrantWarning, match="no effect: 'default_dtype'"):
        tensors = one.run(mlp(), "mixed_quantization", data=feeds(1, 32), config=tmp_path / "q.json")
    assert (tensors["w1"]["weights"].dtype, tensors["w2"]["weights"].dtype) == ("i2", "u1")


def test_grids_propagate_along_several_operators():
    text = """(float[1, 4] x) => (float[1, 4] p, float[1, 4] q) {
        small = Sigmoid(x) n = Neg(x) c = Concat <axis = 1> (small, n) p, q = Split <axis = 1> (c) }"""
    tensors = one.run(build(text), "quantization", data=feeds(1, 4))
    assert len({float(tensors[name]["scale"][0]) for name in "ncpq"}) == 1
    assert tensors["small"]["scale"] == 1 / 256


def test_what_one_refuses():
    with pytest.raises(CalibrantError, match="per channel only"):
        one.run(mlp(), "quantization", dtype="int16", granularity="layer")
    with pytest.raises(CalibrantError, match="--config"):
        one.run(mlp(), "mixed_quantization")
