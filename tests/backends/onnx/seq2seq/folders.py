"""A tiny encoder and decoder in each of optimum's layouts, and a way to generate with them that uses no cache."""

import json
import re

import numpy as np
import onnx
import onnxruntime as ort

from tests.support import build, normal

WIDTH = 32
VOCABULARY = 96
START = 0
ENDS = [2, *range(6, 80, 6)]
GENERATION = {"decoder_start_token_id": START, "eos_token_id": ENDS, "pad_token_id": START, "max_length": 12}
LAYOUTS = {
    "merged": ["decoder_model_merged"],
    "split": ["decoder_model", "decoder_with_past_model"],
    "no cache": ["decoder_model"],
    "all": ["decoder_model_merged", "decoder_model", "decoder_with_past_model"],
}
CACHES = ["decoder.key", "decoder.value", "encoder.key", "encoder.value"]

_TABLE = normal(VOCABULARY, WIDTH, scale=0.3)
_WEIGHTS = {
    "table": _TABLE,
    "head": _TABLE.T.copy(),
    "places": normal(16, WIDTH, scale=0.5),
    "gamma": np.where(np.arange(WIDTH) % 11 == 3, 20, 1).astype("f"),  # outliers, which call for smoothing
    "ones": np.ones(WIDTH, "f"),
    "zeros": np.zeros(WIDTH, "f"),
    **{name: normal(WIDTH, WIDTH, seed=seed, scale=0.04) for seed, name in enumerate(["wq", "wk", "wv"])},
    **{name: normal(WIDTH, WIDTH, seed=seed, scale=0.2) for seed, name in enumerate(["wo", "cq", "ck", "cv"], 3)},
    "co": normal(WIDTH, WIDTH, seed=7, scale=0.6),
    "up": normal(WIDTH, 64, scale=0.2),
    "up_bias": normal(64, scale=0.1),
    "down": normal(64, WIDTH, scale=0.3),
    "hidden": np.float32(-1e9),
    "shown": np.float32(0),
    **{"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "axis": np.array([1]), "axes": np.array([1, 2])},
    "nothing": np.zeros((0, 1, 1, WIDTH), "f"),
}

_FIRST_STEP = """
    known = Identity(zero)
    {start}
    keys = Identity(k4)
    values = Identity(v4)
    cross_k = MatMul(encoder_hidden_states, ck)
    cross_v = MatMul(encoder_hidden_states, cv)
    cross_keys = Unsqueeze(cross_k, axis)
    cross_values = Unsqueeze(cross_v, axis)
    {rest}
"""
_LATER_STEP = """
    past_shape = Shape(past0)
    known = Gather(past_shape, two)
    {start}
    keys = Concat <axis = 2> (past0, k4)
    values = Concat <axis = 2> (past1, v4)
    cross_keys = Identity(past2)
    cross_values = Identity(past3)
    {rest}
"""
_START = """
    shape = Shape(input_ids)
    count = Gather(shape, one)
    total = Add(known, count)
    positions = Range(known, total, one)
    words = Gather(table, input_ids)
    placed = Gather(places, positions)
    x = Add(words, placed)
    n = LayerNormalization(x, gamma, zeros)
    q = MatMul(n, wq)
    k = MatMul(n, wk)
    v = MatMul(n, wv)
    k4 = Unsqueeze(k, axis)
    v4 = Unsqueeze(v, axis)
"""
_ATTENTION = """
    {0}_q = Unsqueeze({1}, axis)
    {0}_k = Transpose <perm = [0, 1, 3, 2]> ({2})
    {0}_scores = MatMul({0}_q, {0}_k)
    {0}_mask = Where({4}, shown, hidden)
    {0}_masked = Add({0}_scores, {0}_mask)
    {0}_shares = Softmax({0}_masked)
    {0}_mixed = MatMul({0}_shares, {3})
    {0} = Squeeze({0}_mixed, axis)
"""
_REST = f"""
    every = Range(zero, total, one)
    rows = Unsqueeze(positions, axis)
    causal = LessOrEqual(every, rows)
    {_ATTENTION.format("own", "q", "keys", "values", "causal")}
    o = MatMul(own, wo)
    y = Add(x, o)
    m = LayerNormalization(y, ones, zeros)
    asked = MatMul(m, cq)
    real = Cast <to = 9> (encoder_attention_mask)
    real4 = Unsqueeze(real, axes)
    {_ATTENTION.format("heard", "asked", "cross_keys", "cross_values", "real4")}
    c = MatMul(heard, co)
    z = Add(y, c)
    l = LayerNormalization(z, ones, zeros)
    u = MatMul(l, up)
    biased = Add(u, up_bias)
    r = Relu(biased)
    d = MatMul(r, down)
    w = Add(z, d)
    h = LayerNormalization(w, ones, zeros)
    scores = MatMul(h, head)
"""
_TOKENS = "int64[N, T] input_ids, int64[N, S] encoder_attention_mask"
_STATES = f"float[N, S, {WIDTH}] encoder_hidden_states"
_PAST = ", ".join(f"float[N, 1, P{index // 2}, {WIDTH}] past{index}" for index in range(4))


def _outputs(names):
    logits, *caches = names
    return ", ".join([f"float[N, T, {VOCABULARY}] {logits}", *(f"float[?, 1, ?, {WIDTH}] {name}" for name in caches)])


def _step(template, names, sources):
    copies = "".join(f"{name} = Identity({source})\n" for name, source in zip(names, sources, strict=False))
    return f"=> ({_outputs(names)}) {{ {template.format(start=_START, rest=_REST)} {copies} }}"


def decoder(name):
    outputs = ["logits", *(f"present{index}" for index in range(4))]
    inner = [f"inner_{output}" for output in outputs]
    first = ["scores", "keys", "values", "cross_keys", "cross_values"]
    later = ["scores", "keys", "values", "nothing", "nothing"]
    if name == "decoder_model":
        text = f"({_TOKENS}, {_STATES}) {_step(_FIRST_STEP, outputs, first)}"
    elif name == "decoder_with_past_model":
        text = f"({_TOKENS}, {_PAST}) {_step(_LATER_STEP, outputs[:3], later)}"
    else:
        text = f"""({_TOKENS}, {_STATES}, {_PAST}, bool[1] use_cache_branch) => ({_outputs(outputs)}) {{
            {", ".join(outputs)} = If(use_cache_branch) <
                else_branch = first () {_step(_FIRST_STEP, inner, first)},
                then_branch = later () {_step(_LATER_STEP, inner, later)}>
        }}"""
    text = re.sub(r"\bpast(\d)", lambda found: f'"past_key_values.0.{CACHES[int(found[1])]}"', text)
    text = re.sub(r"\bpresent(\d)", lambda found: f'"present.0.{CACHES[int(found[1])]}"', text)
    return build(text, **{name: values for name, values in _WEIGHTS.items() if re.search(rf"\b{name}\b", text)})


def encoder(hears):
    """Its names are also the decoder's, as in real exports."""
    if hears:
        inputs = "float[N, 8, 10] input_features"
        start = "f = Conv <pads = [1, 1]> (input_features, filters)\n x = Transpose <perm = [0, 2, 1]> (f)"
        own = {"filters": (WIDTH, 8, 3)}
    else:
        inputs = "int64[N, S] input_ids, int64[N, S] attention_mask"
        start = "x = Gather(table, input_ids)"
        own = {"table": _TABLE}
    return build(
        f"""({inputs}) => (float[N, S, {WIDTH}] last_hidden_state) {{
            {start}
            u = MatMul(x, up)
            r = Relu(u)
            d = MatMul(r, down)
            last_hidden_state = LayerNormalization(d, gamma, zeros)
        }}""",
        **own,
        up=(WIDTH, 48),
        down=(48, WIDTH),
        gamma=np.geomspace(0.1, 2, WIDTH, dtype="f"),
        zeros=_WEIGHTS["zeros"],
    )


def write_folder(folder, layout="merged", hears=False, **generation):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(encoder(hears), folder / "encoder_model.onnx")
    for name in LAYOUTS[layout]:
        onnx.save(decoder(name), folder / f"{name}.onnx")
    words = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(VOCABULARY)}, "unk_token": "w0"}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": START, "content": f"w{START}", "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": words,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps({"is_encoder_decoder": True}))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION | generation))
    return folder


def prompts(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        " ".join(f"w{token}" for token in random.integers(7, VOCABULARY, random.integers(2, 7))) for _ in range(count)
    ]


def clips(count, seed=0):
    return [{"input_features": normal(1, 8, 10, seed=1000 * seed + index)} for index in range(count)]


def feed_of(prompt):
    tokens = np.array([[int(word[1:]) for word in prompt.split()]])
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


class Plain:
    """Generates for one sample with a folder's first step alone, which reads the whole text again for each token."""

    def __init__(self, folder):
        merged = folder / "decoder_model_merged.onnx"
        self._encoder = ort.InferenceSession(folder / "encoder_model.onnx")
        self._decoder = ort.InferenceSession(merged if merged.exists() else folder / "decoder_model.onnx")

    def logits(self, feed, tokens):
        states = self._encoder.run(None, feed)[0]
        given = {
            "input_ids": np.array([tokens]),
            "encoder_hidden_states": states,
            "encoder_attention_mask": np.ones(states.shape[:2], np.int64),
            "use_cache_branch": np.array([False]),
        }
        empty = np.zeros((1, 1, 0, WIDTH), "f")
        inputs = {each.name: given.get(each.name, empty) for each in self._decoder.get_inputs()}
        return self._decoder.run(["logits"], inputs)[0][0]

    def tokens(self, feed):
        tokens = [START]
        while len(tokens) < GENERATION["max_length"] and tokens[-1] not in ENDS:
            tokens.append(int(self.logits(feed, tokens)[-1].argmax()))
        return tokens

    def text(self, feed):
        return " ".join(f"w{token}" for token in self.tokens(feed) if token != START)
