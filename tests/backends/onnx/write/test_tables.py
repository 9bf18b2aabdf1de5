"""Embedding tables at 4 bits, run by ONNX Runtime."""

import numpy as np
import pytest

import calibrant
from tests.support import build, decibels, normal, operators, session


def looking_up(width):
    text = f"""(int64[N,T] input_ids) => (float[N,T,{width}] rows, float[N,T,8] y) {{
        rows = Gather(table, input_ids)
        y = MatMul(rows, w)
    }}"""
    sizes = np.geomspace(0.5, 4, width).astype(np.float32)
    return build(text, table=normal(2000, width) * sizes, w=normal(width, 8))


def tokens():
    return [{"input_ids": ids} for ids in np.random.default_rng(0).integers(0, 2000, (12, 4, 16))]


@pytest.mark.parametrize("width", [64, 96, 129])
def test_a_rule_gives_a_table_4_bits_and_the_runtime_gathers_the_plans_values(width, tmp_path):
    model = looking_up(width)
    result = calibrant.quantize(model, tokens(), recipe=calibrant.Recipe().rule("table", weights="int4"))
    (table,) = result.plan.tables
    every_row = {"input_ids": np.arange(2000)[None]}
    got = session(result.model).run(["rows"], every_row)[0][0]
    np.testing.assert_allclose(got, table.grid.dequantize(table.codes) * table.gain, rtol=1e-5, atol=1e-6)
    assert decibels(session(model).run(["rows"], every_row)[0][0], got) > 19.5
    assert result.comparison.quantized_bytes < 0.7 * 2000 * width

    result.plan.save(tmp_path / "table.plan")
    assert calibrant.quantize(model, plan=tmp_path / "table.plan").model == result.model


def test_a_size_budget_narrows_a_table_only_if_it_must():
    narrow, wide = (calibrant.quantize(looking_up(64), tokens(), max_size=size) for size in ("90kB", "200kB"))
    assert narrow.budget_met and "GatherBlockQuantized" in operators(narrow.model)
    assert wide.budget_met and "GatherBlockQuantized" not in operators(wide.model)


def test_4_bits_for_all_layers_leave_a_table_at_8():
    (table,) = calibrant.quantize(looking_up(64), weights="int4").plan.tables
    assert table.grid.scheme.dtype == "int8"
