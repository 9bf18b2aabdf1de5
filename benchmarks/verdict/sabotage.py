"""Damages each head and a few inner layers of a model, and holds the verdict on each copy against the truth."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks.measuring import print_table
from benchmarks.verdict.subjects import SUBJECTS, run_model
from calibrant import Data
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.normalize import flattened
from calibrant.core.network.weighted import weighted_nodes
from calibrant.data import batches
from calibrant.graph.jobs.backend import backend_of, load_model
from calibrant.graph.jobs.verification import Verifier
from calibrant.graph.targets import as_target

INNER_LAYERS = 3
HEADER = ["model", "task", "copies", "broken", "of those, close", "harmless", "of those, collapsed", "untouched is"]


def _noisy(share):
    def damage(weight, random):
        return weight + share * weight.astype(np.float32).std() * random.standard_normal(weight.shape)

    return damage


DAMAGES = {
    "cut off": lambda weight, random: 0 * weight,
    "halved": lambda weight, random: weight / 2,
    "shuffled": lambda weight, random: random.permutation(weight.ravel()).reshape(weight.shape),
    "noise of a fifth": _noisy(0.2),
    "noise of a half": _noisy(0.5),
}


def chosen_layers(layers, inputs_of, outputs):
    """The heads, from which an output is reached without another layer, and a few evenly spaced others.

    `layers` are the names of their outputs, in running order. `inputs_of` gives the inputs of each tensor's producer.
    """
    seen = set(outputs)
    waiting = list(outputs)
    while waiting:
        tensor = waiting.pop()
        unseen = set() if tensor in layers else set(inputs_of.get(tensor, ())) - seen
        seen |= unseen
        waiting += unseen
    inner = [layer for layer in layers if layer not in seen]
    # In a network with residual connections, the last layer of every block is a head by this rule.
    heads = [layer for layer in layers if layer in seen][-8:]
    places = np.linspace(0, len(inner) - 1, INNER_LAYERS + 2)[1:-1].astype(int)
    return heads + list(dict.fromkeys(inner[place] for place in places if inner))


class OnnxCopies:
    def __init__(self, path):
        self._model = flattened(load_model(path).model)
        network = describe(self._model)
        weights = {node.op.outputs[0]: node.weights[0].name for node in weighted_nodes(network)}
        inputs_of = {name: op.inputs for op in network.ops for name in op.outputs}
        returned = [name for name in network.returned if name in network.outputs or network.producer[name].scope]
        layers = chosen_layers(list(weights), inputs_of, returned)
        self.weights = list(dict.fromkeys(weights[layer] for layer in layers))

    def write(self, path, weight=None, damage=None):
        model = self._model.clone()
        if weight:
            value = model.graph.initializers[weight]
            array = value.const_value.numpy()
            value.const_value = ir.tensor(damage(array, np.random.default_rng(0)).astype(array.dtype), name=weight)
        ir.save(model, path)

    def write_reordered(self, path):
        """With its outputs listed backwards, and the items of a TopK too."""
        self.write(path)
        model = onnx.load(path)
        model.graph.output.reverse()
        for index, node in enumerate(model.graph.node):
            if node.op_type == "TopK" and node.output[1] == "order":
                node.output[1] = "sorted"
                model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(100)[::-1].copy(), "backwards"))
                model.graph.node.insert(
                    index + 1, onnx.helper.make_node("Gather", ["sorted", "backwards"], ["order"], axis=1)
                )
        onnx.save(model, path)


class LiteRtCopies:
    def __init__(self, path):
        from ai_edge_litert import schema_py_generated as schema

        self._content = path.read_bytes()
        model = schema.ModelT.InitFromPackedBuf(self._content, 0)
        graph = model.subgraphs[0]
        inputs_of = {
            int(output): operator.inputs.tolist() for operator in graph.operators for output in operator.outputs
        }

        def stored(tensor):
            """Past DEQUANTIZE and DENSIFY."""
            while len(inputs_of.get(tensor, ())) == 1:
                (tensor,) = inputs_of[tensor]
            entry = graph.tensors[tensor]
            dtype = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16}.get(entry.type)
            data = model.buffers[entry.buffer].data
            return data.view(dtype) if dtype and data is not None and len(entry.shape) > 1 else None

        arrays = {output: stored(inputs[1]) for output, inputs in inputs_of.items() if len(inputs) > 2}
        self._arrays = {output: array for output, array in arrays.items() if array is not None}
        self.weights = chosen_layers(list(self._arrays), inputs_of, graph.outputs.tolist())

    def write(self, path, weight=None, damage=None):
        content = self._content
        if weight is not None:
            array = self._arrays[weight]
            damaged = damage(array, np.random.default_rng(0)).astype(array.dtype)
            content = content.replace(array.tobytes(), damaged.tobytes(), 1)
        path.write_bytes(content)

    write_reordered = None


def _row(name, folder):
    subject = SUBJECTS[name]()
    copies = (OnnxCopies if subject.path.suffix == ".onnx" else LiteRtCopies)(subject.path)
    fresh = subject.feeds(subject.judged, subject.fresh)
    truth = run_model(subject.path, fresh)
    # As `compare` judges, but the float model is run once for all copies, and nothing is timed.
    source = load_model(subject.path)
    verifier = Verifier(source, as_target(backend_of(source).default_target(source)))
    judge = verifier.reference(batches(Data(subject.feeds(0, subject.judged)), source.specs))
    path = folder / f"copy{subject.path.suffix}"

    harmless = []
    for write in filter(None, (copies.write, copies.write_reordered)):
        write(path)
        harmless.append(judge(load_model(path)).verdict.value)
    counts = Counter()
    for weight in copies.weights:
        for kind, damage in DAMAGES.items():
            copies.write(path, weight, damage)
            accuracy = judge(load_model(path))
            is_broken = bool(subject.is_broken(truth, run_model(path, fresh)))
            counts.update(copies=1, broken=is_broken, flattered=is_broken and accuracy.verdict == "close")
            cause = accuracy.findings[0].cause if accuracy.findings else ""
            print(name, weight, kind, "BROKEN" * is_broken, accuracy.verdict, cause, sep="; ", file=sys.stderr)
    figures = [counts["copies"], counts["broken"], counts["flattered"], len(harmless), harmless.count("collapsed")]
    return [name, judge(source).task.name, *figures, harmless[0]]


def run(*names):
    with tempfile.TemporaryDirectory() as folder:
        print_table("Sabotage", HEADER, (_row(name, Path(folder)) for name in names or SUBJECTS))
