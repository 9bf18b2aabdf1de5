"""Bad input ends with status 2, a message that names it, and no output."""

import contextlib
import os
import pickle
import resource
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant import CalibrantError
from calibrant.data import InputSpec, batches
from calibrant.interop import one, tensorrt
from calibrant.support.archive import write_archive
from tests.support import feeds, mlp, normal, write_case


def refused(run, case, *words):
    assert (run.status, case.out.exists(), run.out) == (2, False, "")
    assert [word for word in words if word not in run.err] == [], run.err
    assert list(case.folder.glob(".*")) == []


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.full((2, 32), np.nan)}, ["'x'", "NaN"]),
        ({"x": np.full((2, 32), np.inf)}, ["'x'", "infinity"]),
        ({"x": np.full((2, 32), 1e300)}, ["'x'", "float32"]),
        ({"x": normal(2, 31)}, ["'x'", "(2, 31)", "32"]),
        ({"y": normal(2, 32), "z": normal(2, 32)}, ["'x'", "'y'"]),
        ({"x": np.array([[{}] * 32])}, ["'x'", "pickled"]),
    ],
)
@pytest.mark.parametrize("command", ["quantize", "calibrate"])
def test_a_bad_batch(cli, case, command, arrays, words):
    np.savez(case.data / "batch_5.npz", **arrays)
    refused(cli(command, case.model, "--data", case.data, "-o", case.out), case, "batch_5.npz", *words)


@pytest.mark.parametrize("name", ["model.onnx", "data/batch_2.npz"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"<html>404</html>", lambda b: pickle.dumps([1])]
)
def test_a_damaged_file(cli, case, name, damage):
    (case.folder / name).write_bytes(damage((case.folder / name).read_bytes()))
    refused(cli("quantize", case.model, "--data", case.data, "-o", case.out), case, name)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("--methd mse", "--method"),
        ("--method entrpy", "'entropy'"),
        ("--method percentile:0.99", "percent"),
        ("--target tensorflow", "tensorrt"),
        ("--weights fp8", "--target"),
        ("--weights int4 --activations uint8", "--activations none"),
        ("--weights int4 --block-size 48", "64"),
        ("--batch-size 0", "batch_size"),
        ("--workers 0", "workers"),
        ("--min-sqnr nan", "finite"),
        ("--exclude nothing", "'nothing'"),
        ("--recipe absent.json", "absent.json"),
        ("--eval-data absent", "absent"),
        ("--provider Magic", "CPUExecutionProvider"),
    ],
)
def test_a_bad_option(cli, case, arguments, word):
    refused(cli("quantize", case.model, "--data", case.data, "-o", case.out, *arguments.split()), case, word)


def external(case):
    onnx.save(mlp(), case.model, save_as_external_data=True, location="weights.bin")
    return case.folder / "weights.bin"


def test_the_output_never_overwrites_an_input(cli, case):
    weights = external(case)
    (case.folder / "link.onnx").symlink_to(case.model)
    before = case.model.read_bytes(), weights.read_bytes()
    for command in ("quantize", "calibrate"):
        for output in (case.model, case.folder / "link.onnx", weights):
            refused(cli(command, case.model, "--data", case.data, "-o", output), case, "overwrite")
    assert (case.model.read_bytes(), weights.read_bytes()) == before


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_stays_inside_the_models_folder(cli, tmp_path, way):
    case = write_case(tmp_path / "inner", mlp(), feeds(4, 32))
    external(case).rename(tmp_path / "secret.bin")
    (case.folder / "link.bin").symlink_to(tmp_path / "secret.bin")
    model = onnx.load(case.model, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = {"relative": "../secret.bin", "absolute": str(tmp_path / "secret.bin"), "link": "link.bin"}[
                way
            ]
    case.model.write_bytes(model.SerializeToString())
    refused(cli("quantize", case.model, "--data", case.data, "-o", case.out), case, "outside its own folder")


def test_statistics_that_do_not_fit_are_refused(cli, case):
    path = case.folder / "s.calib"
    command = "quantize", case.model, "--stats", path, "-o", case.out
    calibrant.calibrate(mlp(b3=np.ones(10, "f")), feeds(4, 32)).save(path)
    refused(cli(*command), case, "other weights")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    refused(cli(*command), case, "s.calib", "damaged")
    write_archive(path, "statistics", 99, {}, {})
    refused(cli(*command), case, "s.calib", "Upgrade")


def limited(kind, size, *arguments):
    def limit():
        resource.setrlimit(kind, (size, size))

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        ["calibrant", *arguments], capture_output=True, text=True, preexec_fn=limit, env=environment, timeout=120
    )


def test_a_full_disk_leaves_the_earlier_file_whole(case):
    calibrant.calibrate(mlp(), feeds(4, 32))  # so that no compiled code is left to be cached
    out = case.out.with_suffix(".calib")
    out.write_bytes(b"earlier")
    run = limited(resource.RLIMIT_FSIZE, 60_000, "calibrate", case.model, "--data", case.data, "-o", out)
    assert (run.returncode, out.read_bytes(), list(case.folder.glob(".*"))) == (2, b"earlier", [])
    assert "Cannot write" in run.stderr


def huge_shape(case):
    with zipfile.ZipFile(case.data / "batch_0.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 32)})
    return []


def huge_weight(case):
    model = mlp()
    model.graph.initializer[0].dims[0] = 2**40
    case.model.write_bytes(model.SerializeToString())
    return []


def nested_functions(case):
    model, helper = mlp(), onnx.helper
    for level in range(40):
        calls = [helper.make_node(f"f{level + 1}", [a], [b], domain="own") for a, b in ("xm", "my")]
        model.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], calls, model.opset_import))
    model.graph.node[1].op_type, model.graph.node[1].domain = "f0", "own"
    case.model.write_bytes(model.SerializeToString())
    return []


def deep_recipe(case):
    (case.folder / "r.json").write_text("[" * 500_000)
    return ["--recipe", case.folder / "r.json"]


def long_recipe(case):
    with (case.folder / "r.toml").open("wb") as file:
        file.truncate(8 << 30)
    return ["--recipe", case.folder / "r.toml"]


@pytest.mark.parametrize("prepare", [huge_shape, huge_weight, nested_functions, deep_recipe, long_recipe])
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(case, prepare):
    run = limited(
        resource.RLIMIT_DATA, 1500 << 20, "quantize", case.model, "--data", case.data, "-o", case.out, *prepare(case)
    )
    assert run.returncode == 2
    assert "Traceback" not in run.stderr
    assert "Out of memory" not in run.stderr


@pytest.fixture(scope="module")
def parsers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsers")
    spec = [InputSpec("x", np.dtype("f"), ("N", 32))]
    result = calibrant.quantize(mlp(), feeds(4, 32, count=1), verify=False)
    result.stats.save(folder / "s.calib")
    result.plan.save(folder / "p.plan")
    tensorrt.to_cache(result.stats, "minmax").save(folder / "c.cache")
    calibrant.Recipe(method=calibrant.Percentile(99)).exclude("a*").save(folder / "r.json")
    (folder / "r.toml").write_text('method = "mse"\n[[rules]]\nmatch = "a*"\nexclude = true\n')
    (folder / "q.json").write_text('{"layers": [{"names": ["r"], "dtype": "int16", "granularity": "channel"}]}')
    (folder / "a.json").write_text(result.stats["x"].to_json())
    (folder / "d.jsonl").write_text(f'{{"x": {[0.5] * 32}}}\n')
    np.savez(folder / "d.npz", x=normal(1, 32))
    np.save(folder / "d.npy", normal(1, 32))
    readers = {
        "s.calib": calibrant.Statistics.load,
        "p.plan": calibrant.Plan.load,
        "c.cache": tensorrt.CalibrationCache.load,
        "r.json": calibrant.Recipe.load,
        "r.toml": calibrant.Recipe.load,
        "q.json": lambda path: one.run(mlp(), "mixed_fake_quantization", config=path),
        "a.json": lambda path: calibrant.ActivationStats.from_json(path.read_text("latin-1")),
    } | dict.fromkeys(["d.npz", "d.npy", "d.jsonl"], lambda path: list(batches(calibrant.Data(path), spec)))
    for name, reader in readers.items():
        reader(folder / name)
    return folder, readers


@given(
    st.lists(
        st.tuples(
            st.integers(0, 400),
            st.integers(0, 4),
            st.binary(max_size=3) | st.sampled_from([b"null", b"[]", b"-1", b'""']),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_parsers_accept_or_refuse_but_never_crash(parsers, edits):
    folder, readers = parsers
    for name, reader in readers.items():
        content = bytearray((folder / name).read_bytes())
        for at, length, new in edits:
            content[at % len(content) : at % len(content) + length] = new
        (folder / f"edited.{name}").write_bytes(content)
        with contextlib.suppress(CalibrantError):
            reader(folder / f"edited.{name}")
