import numpy as np
import pytest

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from tests.backends.onnx.graphs import build, prepared_proto
from tests.support import normal, operators


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_weights_whose_gates_are_reordered_in_the_graph_are_stored(kind, gates):
    model = build(
        f"""(float[T,N,6] x) => (float[T,1,N,6] y) {{
            first, rest = Split(raw, sizes) joined = Concat <axis = 0> (rest, first) w = Unsqueeze(joined, zero)
            y = {kind} <hidden_size = 6> (x, w, w)
        }}""",
        raw=(6 * gates, 6),
        sizes=np.array([2, 6 * gates - 2]),
        zero=np.array([0]),
    )
    assert operators(prepared_proto(model, {"x": normal(3, 2, 6)})) == {kind: 1}


@pytest.mark.parametrize("second_table", ["table", "copy"])
def test_branches_share_one_table_and_one_transpose(second_table):
    def branch(name, table):
        return f"""{name} () => (float[N,50] {name}_y) {{
            {name}_e = Gather({table}, ids) {name}_t = Transpose({table}) {name}_y = MatMul({name}_e, {name}_t)
        }}"""

    model = build(
        f"""(int64[N] ids, bool flag) => (float[N,50] y) {{
            y = If <then_branch = {branch("a", "table")}, else_branch = {branch("b", second_table)}> (flag)
        }}""",
        table=normal(50, 8),
        copy=normal(50, 8),
    )
    prepared_proto(model, {"ids": np.arange(4), "flag": np.array(False)})
    constants = prepare(load(model)).network.constants.values()
    assert sorted((constant.shape, constant.transposed) for constant in constants) == [
        ((8, 50), True),
        ((50, 8), False),
    ]
