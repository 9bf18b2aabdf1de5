import pytest

from calibrant.backends.onnx.load import load
from tests.backends.onnx.graphs import build

GROUPED = "y, pk, pv = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>"


@pytest.mark.parametrize(
    ("nodes", "sizes"),
    [
        (f"q = MatMul(n, w64) kv = MatMul(n, w32) {GROUPED} (q, kv, kv, keys, values, ends, total)", [16, 16]),
        (f'all = MatMul(n, w64) {GROUPED} (all, "", "", keys, values, ends, total)', [8, 8]),
        (
            """q = MatMul(n, w64) v = MatMul(n, w32)
            y, pk, pv = com.microsoft.MultiHeadAttention <num_heads = 2> (q, q, v, "", "", "", keys, values)""",
            [32, 16],
        ),
        ("k = Reshape(n, heads) y = Concat <axis = -2> (keys, k)", [4, "D"]),
    ],
    ids=["grouped", "packed", "narrower values", "concatenated"],
)
def test_an_open_head_size_is_read_from_the_graph(nodes, sizes):
    model = build(
        f"""(float[B,T,8] x, float[B,2,P,D] keys, float[B,2,P,D] values, int32[B] ends, int32 total) => (float[] y) {{
            n = com.microsoft.Gelu(x) {nodes}
        }}""",
        w64=(8, 64),
        w32=(8, 32),
        heads=[0, 2, -1, 4],
    )
    assert [spec.shape for spec in load(model).specs[1:3]] == [("B", 2, "P", size) for size in sizes]
