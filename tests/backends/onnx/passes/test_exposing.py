"""Weights inside fused operators and Einsum come out as layers and tables, and the model computes the same."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.network.layers import find_layers
from tests.backends.onnx.graphs import build, prepared_proto
from tests.support import normal, operators


def layer_names(model, feed):
    prepared_proto(model, feed)
    network = prepare(load(model)).network
    layers = find_layers(network)
    assert all({layer.input, layer.output} <= network.floats for layer in layers)
    return [layer.name for layer in layers]


@pytest.mark.parametrize("inputs", ["x, w", "x, w, b", "x, w, b, x"])
@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"Tanh"',
        '"Sigmoid"',
        '"LeakyRelu", activation_params = [0.3]',
        '"Clip", activation_params = [-0.5, 0.7]',
        '"HardSigmoid", activation_params = [0.4, 0.1]',
    ],
)
def test_fused_conv(inputs, activation):
    node = f"com.microsoft.FusedConv <activation = {activation}, group = 2, pads = [1,1,1,1]> ({inputs})"
    model = build(f"(float[N,4,5,5] x) => (float[N,4,5,5] y) {{ y = {node} }}", opset=11, w=(4, 2, 3, 3), b=(4,))
    assert layer_names(model, {"x": normal(2, 4, 5, 5)}) == ["y_node"]


@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"LeakyRelu", activation_alpha = 0.3',
        '"HardSigmoid", activation_alpha = 0.3, activation_beta = 0.2',
        '"Selu", activation_alpha = 1.2, activation_gamma = 0.7',
    ],
)
def test_fused_gemm(activation):
    node = f"com.microsoft.FusedGemm <activation = {activation}, transB = 1, alpha = 0.5, beta = 2.0> (x, w, b)"
    model = build(f"(float[N,8] x) => (float[N,6] y) {{ y = {node} }}", w=(6, 8), b=(6,))
    assert layer_names(model, {"x": normal(3, 8)}) == ["y_node"]


@settings(max_examples=20)
@given(st.lists(st.integers(0, 1), min_size=4, max_size=4), st.sampled_from([1.0, 0.25]))
def test_fused_matmul(flags, alpha):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attributes = ", ".join(f"{name} = {flag}" for name, flag in zip(names, flags, strict=True))
    node = f"com.microsoft.FusedMatMul <alpha = {alpha}, {attributes}> (x, w)"
    model = build(f"(float[3,3,3,3] x) => (float[3,3,3,3] y) {{ y = {node} }}", w=(3, 3, 3, 3))
    assert layer_names(model, {"x": normal(3, 3, 3, 3)}) == ["y_node"]


def einsum(equation, x, w, operands="x, w"):
    text = f'(float{list(x)} x) => (float[] y) {{ y = Einsum <equation = "{equation}"> ({operands}) }}'
    return build(text, w=w), {"x": normal(*x)}


@pytest.mark.parametrize(
    "case",
    [
        ("bsi,io->bso", (2, 3, 4), (4, 5)),
        ("...i, oi -> ...o", (2, 3, 4), (5, 4)),
        ("...j,ja", (2, 3, 4), (4, 5)),
        ("zj,ja", (3, 4), (4, 5)),
        ("bsd,dnh->bnsh", (2, 3, 4), (4, 5, 6)),
        ("bnsh,hnd->bsd", (2, 3, 4, 5), (5, 3, 6)),
        ("oc,bchw->bohw", (2, 3, 4, 5), (6, 3), "w, x"),
        ("bi,i->b", (2, 3), (3,)),
    ],
    ids=lambda case: case[0],
)
def test_an_einsum_that_is_a_product_becomes_a_layer(case):
    assert layer_names(*einsum(*case)) == ["y_node"]


@pytest.mark.parametrize(
    "case",
    [
        ("bhi,hio->bho", (2, 3, 4), (3, 4, 5)),
        ("bsi,io->bo", (2, 3, 4), (4, 5)),
        ("bii,io->bo", (2, 4, 4), (4, 5)),
        ("bi,io->b", (2, 4), (4, 5)),
        ("bi,o->bio", (2, 4), (5,)),
    ],
    ids=lambda case: case[0],
)
def test_any_other_einsum_stays(case):
    assert operators(prepared_proto(*einsum(*case))) == {"Einsum": 1}


MASKS = {
    "none": None,
    "lengths": np.array([5, 3], np.int32),
    "keys": np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]], np.int32),
    "pairs": (normal(2, 5, 5) > -1).astype(np.int32),
    "ends and starts": np.array([5, 4, 0, 1], np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("attributes", "width", "opset"),
    [("", 24, 13), (", unidirectional = 1, scale = 0.3", 24, 18), (", qkv_hidden_sizes = [4, 4, 8]", 16, 17)],
)
def test_attention(mask, attributes, width, opset):
    feed = {"x": normal(2, 5, 8)}
    inputs = "float[2,5,8] x"
    if MASKS[mask] is not None:
        feed["mask"] = MASKS[mask]
        inputs += f", int32{list(MASKS[mask].shape)} mask"
    operands = "x, w, b, " + ("mask" if "mask" in feed else '""') + ', "", scores'
    text = f"({inputs}) => (float[2,5,8] y) {{ y = com.microsoft.Attention <num_heads = 2{attributes}> ({operands}) }}"
    model = build(text, opset, w=(8, width), b=(width,), scores=(2, 2, 5, 5))
    assert layer_names(model, feed) == ([] if mask == "ends and starts" else ["y_node"])


@pytest.mark.parametrize(("tokens", "past"), [(1, 3), (4, 3), (4, 0)])
def test_attention_with_a_cache(tokens, past):
    model = build(
        """(float[N,T,8] x, float[2,N,2,P,4] past) => (float[N,T,8] y, float[2,N,2,S,4] present) {
            y, present = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, "", past)
        }""",
        w=(8, 24),
        b=(24,),
    )
    assert layer_names(model, {"x": normal(3, tokens, 8), "past": normal(2, 3, 2, past, 4)}) == ["y_node"]


@pytest.mark.parametrize(
    "operands",
    [
        'ids, "", words, places, "", gain, shift',
        "ids, kinds, words, places, segments, gain, shift, mask",
        "ids, kinds, words, places, segments, gain, shift, mask, kinds",
    ],
)
def test_embeddings_and_the_attention_behind_them(operands):
    model = build(
        f"""(int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask) => (float[N,T,8] y, int32[N] n, float[N,T,8] total) {{
            h, n, total = com.microsoft.EmbedLayerNormalization <epsilon = 0.01> ({operands})
            y = com.microsoft.Attention <num_heads = 2> (h, w, b, n)
        }}""",
        **{"words": (30, 8), "places": (9, 8), "segments": (2, 8), "gain": (8,), "shift": (8,)},
        **{"w": (8, 24), "b": (24,)},
    )
    random = np.random.default_rng(0)
    feed = {"ids": random.integers(0, 30, (2, 5)), "kinds": random.integers(0, 2, (2, 5))}
    feed = {name: array.astype(np.int32) for name, array in (feed | {"mask": np.arange(5) < [[5], [3]]}).items()}
    assert operators(prepared_proto(model, feed)).keys().isdisjoint({"Attention", "EmbedLayerNormalization"})
