"""Small models, and measurements that do not rely on Calibrant's own."""

import importlib.util
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def build(text, opset=17, ir_version=8, **weights):
    """A model from ONNX's text form. A weight is an array, or a shape to fill at random."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> g {text}')
    for seed, (name, values) in enumerate(weights.items()):
        if isinstance(values, tuple):
            values = normal(*values, seed=seed, scale=np.prod(values[1:] or 16) ** -0.5)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_node"
    return model


def mlp(width=32, **weights):
    return build(
        f"""(float[N, {width}] x) => (float[N, 10] logits) {{
            a = Gemm <transB = 1> (x, w1, b1)
            r = Relu(a)
            m = MatMul(r, w2)
            b = Add(m, b2)
            t = Tanh(b)
            logits = Gemm(t, w3, b3)
        }}""",
        **{"w1": (64, width), "b1": (64,), "w2": (64, 48), "b2": (48,), "w3": (48, 10), "b3": (10,)} | weights,
    )


def cnn(batch="N"):
    return build(
        f"""(float[{batch}, 3, 12, 12] x) => (float[{batch}, 5] logits) {{
            c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)
            n1 = BatchNormalization(c1, gamma, beta, mean, variance)
            r1 = Relu(n1)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
            c2 = Conv <pads = [1, 1, 1, 1], group = 8> (p, w2, b2)
            r2 = Relu(c2)
            c3 = Conv(r2, w3, b3)
            s = Add(c3, p)
            r3 = Relu(s)
            c4 = Conv(r3, w4)
            g = GlobalAveragePool(c4)
            f = Flatten(g)
            logits = Gemm <transB = 1> (f, w5, b5)
        }}""",
        **{"w1": (8, 3, 3, 3), "gamma": np.geomspace(0.2, 3, 8, dtype="f"), "beta": (8,), "mean": (8,)},
        **{"variance": np.full(8, 0.7, "f"), "w2": (8, 1, 3, 3), "b2": (8,), "w3": (8, 8, 1, 1), "b3": (8,)},
        **{"w4": (16, 8, 3, 3), "w5": (5, 16), "b5": (5,)},
    )


def transformer(mask=-3.4028235e38):
    """One block with a padding mask, outlier channels, and a head tied to its embedding table."""
    outliers = np.where(np.arange(64) % 21 == 3, 30, 1).astype("f")
    return build(
        """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 200] logits) {
            e = Gather(table, input_ids)
            n = LayerNormalization(e, gamma, beta)
            q = MatMul(n, wq)
            k = MatMul(n, wk)
            v = MatMul(n, wv)
            kt = Transpose <perm = [0, 2, 1]> (k)
            scores = MatMul(q, kt)
            real = Cast <to = 9> (attention_mask)
            added = Where(real, zero, lowest)
            spread = Unsqueeze(added, one)
            masked = Add(scores, spread)
            p = Softmax(masked)
            mixed = MatMul(p, v)
            h = Add(e, mixed)
            n2 = LayerNormalization(h, ones, beta)
            up = MatMul(n2, wu)
            biased = Add(up, bu)
            act = Gelu(biased)
            down = MatMul(act, wd)
            out = Add(h, down)
            head = Transpose(table)
            logits = MatMul(out, head)
        }""",
        opset=20,
        ir_version=9,
        **{"table": normal(200, 64), "gamma": outliers, "beta": (64,), "ones": np.ones(64, "f")},
        **{f"w{x}": normal(64, 64, seed=ord(x), scale=0.05) / outliers[:, None] for x in "qkv"},
        **{"wu": (64, 96), "bu": (96,), "wd": (96, 64), "zero": np.float32(0), "lowest": np.float32(mask)},
        one=np.array([1]),
    )


def feeds(*shape, count=12, seed=0, name="x"):
    return [{name: normal(*shape, seed=1000 * seed + index + 50)} for index in range(count)]


def token_feeds(count=12, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "input_ids": random.integers(0, 200, (4, 16)),
            "attention_mask": (np.arange(16) < random.integers(6, 17, (4, 1))) * 1,
        }
        for _ in range(count)
    ]


def session(model, optimize=True, **config):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    model = getattr(model, "model", model)
    return ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)


def decibels(reference, actual):
    reference = np.asarray(reference, np.float64)
    return 10 * np.log10(np.sum(reference**2) / (np.sum((reference - np.asarray(actual)) ** 2) + 1e-300))


def sqnr(reference, quantized, batches, optimize=True):
    """Of the worst output, on the real runtime."""
    runs = [[model.run(None, feed) for feed in batches] for model in (session(reference), session(quantized, optimize))]
    joined = [
        [np.concatenate([np.ravel(part) for part in output]) for output in zip(*run, strict=True)] for run in runs
    ]
    return min(map(decibels, *joined))


def optimized_operators(model, folder):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "optimized.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(model.SerializeToString(), options)
    return operators(onnx.load(folder / "optimized.onnx"))


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def write_case(folder, model, batches):
    (folder / "data").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    for index, feed in enumerate(batches):
        np.savez(folder / "data" / f"batch_{index}.npz", **feed)
    return SimpleNamespace(model=folder / "model.onnx", data=folder / "data", out=folder / "out.onnx", folder=folder)


def outside_script(path):
    spec = importlib.util.spec_from_file_location(f"outside_{path.parent.name}", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), vars(module))  # leaves no bytecode beside it
    return module


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def correlated_rows(count, width, seed=0):
    """Rows in which a few directions hold most of the energy, as in a trained model."""
    mixing = normal(width, width) * np.geomspace(0.02, 1, width, dtype="f")[:, None]
    return normal(count, width, seed=seed + 1) @ mixing


def fragile():
    """Its middle layer takes small differences of large, equal inputs."""
    first, second = np.tile(normal(32, 32, scale=5), (2, 1)) + normal(64, 32, scale=0.02), normal(32, 48)
    text = """(float[N, 32] x) => (float[N, 10] y) {
        s = MatMul(x, w0) a = Gemm <transB = 1> (s, w1) m = MatMul(a, w2)
        n = MatMul(m, w3) o = MatMul(n, w4) y = MatMul(o, w5) }"""
    rotations = {f"w{i}": np.linalg.qr(normal(n, n, seed=i))[0] for i, n in ((0, 32), (3, 48), (4, 48))}
    return build(text, w1=first, w2=np.r_[second, -second], w5=(48, 10), **rotations)
