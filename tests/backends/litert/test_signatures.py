"""Models with several entry points."""

import numpy as np
import pytest

import calibrant
from calibrant.errors import CalibrantError
from tests.backends.litert.building import Net, codes, interpreter
from tests.support import decibels, normal


def two_signatures(folder, second_input="z"):
    """The second has a huge weight for an input that is tiny, which rounding ruins unless it knows."""
    net = Net()
    net.gives(net.dense(net.input(1, 16), 8)).sign("encode", ["x"], ["y"])
    weight = net.random(8, 64)
    weight[:, 0] = 500
    other = net.subgraph()
    other.gives(other.dense(other.dense(other.input(1, 64), 8, weight=weight), 8)).sign("decode", [second_input], ["y"])
    return net.save(folder)


def for_encode(count=64):
    return [{"x": row} for row in normal(count, 1, 16)]


def for_decode(name="z", count=64, seed=1):
    rows = normal(count, 1, 64, seed=seed)
    rows[..., 0] *= 1e-3
    return [{name: row} for row in rows]


def sqnr_of_decode(path, content, name="z"):
    runners = [interpreter(each).get_signature_runner("decode") for each in (path.read_bytes(), content)]
    want, got = (np.array([runner(**feed)["y"] for feed in for_decode(name, seed=2)]) for runner in runners)
    return 10 * np.log10(np.sum(want**2) / max(np.sum((want - got) ** 2), 1e-30))


@pytest.mark.parametrize("settings", [{}, {"activations": "dynamic", "method": "minmax"}, {"min_sqnr": 20}], ids=str)
def test_a_signature_without_data_stays_as_it_is_and_earns_no_verdict(settings, tmp_path):
    path = two_signatures(tmp_path)
    result = calibrant.quantize(path, for_encode(), **settings)
    assert sqnr_of_decode(path, result.model) > 100
    assert (result.comparison.verdict, bool(result.budget_met)) == ("not measured", False)
    assert "'decode'" in result.comparison.findings[0].cause
    assert [kernel.integer for kernel in result.comparison.kernels] == [True, False, False]


def test_only_the_second_signature_can_have_data(tmp_path):
    result = calibrant.quantize(two_signatures(tmp_path), for_decode(), method="minmax")
    assert (codes(result.model, 0), codes(result.model, 1)[0]) == (["FULLY_CONNECTED"], "QUANTIZE")
    assert any("'encode'" in finding.cause for finding in result.comparison.findings)


@pytest.mark.parametrize("name", ["z", "x"])
def test_each_signature_gets_the_data_with_its_names_and_shapes(name, tmp_path):
    path = two_signatures(tmp_path, name)
    mixed = (feed for pair in zip(for_encode(), for_decode(name), strict=True) for feed in pair)
    result = calibrant.quantize(path, mixed, method="minmax")
    real = sqnr_of_decode(path, result.model, name)
    assert [output.name for output in result.comparison.outputs] == ["y", "decode/y"]
    assert result.comparison.sqnr_db == pytest.approx(real, abs=3)
    assert real < 15 and "signature 'decode'" in result.comparison.findings[0].cause
    result.report(tmp_path / "report.html")


@pytest.mark.parametrize("budget", [{"min_sqnr": 30}, {"max_drop": 0.03, "task": "generic"}, {}], ids=str)
def test_a_budget_and_the_default_protect_every_signature(budget, tmp_path):
    path = two_signatures(tmp_path)
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "first.npz", x=normal(96, 16))
    np.savez(tmp_path / "data" / "second.npz", z=np.concatenate([feed["z"] for feed in for_decode(count=96)]))
    result = calibrant.quantize(path, tmp_path / "data", **budget)
    assert sqnr_of_decode(path, result.model) > 25


def test_a_signature_that_reads_what_another_stored_gets_no_ranges_and_no_verdict(tmp_path):
    net = Net()
    handle = net.variable(np.zeros((1, 8)))
    net.gives(net.dense(net.add(net.dense(net.input(1, 16), 8), net.op("READ_VARIABLE", handle, shapes=[(1, 8)])), 8))
    net.sign("use", ["x"], ["y"])
    other = net.subgraph()
    stored = other.dense(other.input(1, 64), 8)
    same = other.op("VAR_HANDLE", table="VarHandle", dtype="resource", container="", sharedName="state", shapes=[()])
    other.statement("ASSIGN_VARIABLE", same, stored)
    path = other.gives(stored).sign("store", ["z"], ["y"]).save(tmp_path)
    contexts = [{"z": 10 * feed["z"]} for feed in for_decode()]
    result = calibrant.quantize(path, [*for_encode(), *contexts])

    outputs = []
    for content in (path.read_bytes(), result.model):
        loaded = interpreter(content)
        store, use = map(loaded.get_signature_runner, ("store", "use"))
        outputs.append(np.array([(store(**z), use(**x)["y"])[1] for z, x in zip(contexts, for_encode(), strict=True)]))
    assert decibels(*outputs) > 28
    assert (result.comparison.verdict, "'use'" in result.comparison.findings[0].cause) == ("not measured", True)


def test_data_that_fits_no_signature_is_refused(tmp_path):
    with pytest.raises(CalibrantError, match=r"input 'z' has shape \(1, 5\)"):
        calibrant.quantize(two_signatures(tmp_path), [*for_encode(4), {"z": normal(1, 5)}])
