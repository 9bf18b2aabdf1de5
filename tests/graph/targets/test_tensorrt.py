import pytest

import calibrant
from tests.support import build, cnn, feeds, mlp, sqnr


def execution(result):
    return result.comparison.to_dict()["runtime"]["execution"]


@pytest.fixture
def builder():
    pytest.importorskip("tensorrt_rtx_libs")


@pytest.mark.parametrize(
    ("width", "block_size", "scheme"),
    [
        (128, None, "int4 symmetric blocks of 64"),
        (192, 128, "int4 symmetric blocks of 64"),
        (96, None, "int8 symmetric per channel"),
        (312, None, "int8 symmetric per channel"),
    ],
)
def test_int4_has_whole_blocks_or_becomes_int8(builder, width, block_size, scheme):
    model = build(f"(float[8, {width}] x) => (float[8, 24] y) {{ y = MatMul(x, w) }}", w=(width, 24))
    result = calibrant.quantize(model, feeds(8, width), target="tensorrt", weights="int4", block_size=block_size)
    (layer,) = result.plan.layers
    assert str(layer.grid.scheme) == scheme
    assert ("cannot run it with int4" in layer.reason) == (width != 128)
    assert execution(result) == "built"
    assert sqnr(model, result, feeds(8, width, seed=1), optimize=False) > 16


def test_convolutions_get_no_int4(builder):
    result = calibrant.quantize(cnn(), feeds(2, 3, 12, 12), target="tensorrt", weights="int4")
    assert {layer.grid.scheme.dtype for layer in result.plan.layers} == {"int8"}
    assert execution(result) == "built"


def test_another_targets_model_is_refused(builder):
    affine = calibrant.quantize(mlp(), feeds(16, 32), verify=False)
    with pytest.warns(calibrant.CalibrantWarning, match="REFUSED BY TensorRT-RTX: (Deq|Q)uantizeLinear"):
        calibrant.compare(mlp(), affine, feeds(16, 32), target="tensorrt")


def test_free_sizes_without_data_are_only_parsed(builder):
    assert execution(calibrant.quantize(mlp(), target="tensorrt", activations="none")) == "parsed"
    assert execution(calibrant.quantize(cnn(2), target="tensorrt", activations="none")) == "built"
