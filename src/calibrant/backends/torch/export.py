"""Exports a module to ONNX, with the free axes that its batches show."""

from __future__ import annotations

import ast
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
import onnx_ir as ir
import torch

from calibrant.backends.onnx.edit import Editor
from calibrant.backends.onnx.fingerprint import EXPORTERS_NAME
from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.torch.calling import Caller, output_tensors
from calibrant.backends.torch.copying import copy_for_inference
from calibrant.backends.torch.evaluation import evaluating, mode_changes_weights
from calibrant.backends.torch.export_check import Axes, Flaw, FreeAxis, find_flaws, fixed_sizes
from calibrant.backends.torch.layers import check_module
from calibrant.backends.torch.probing import find_caller
from calibrant.data import Data, Feed, batches
from calibrant.data.sources import forked
from calibrant.errors import CalibrantError, import_extra, warn

_INSPECTED_BATCHES = 32  # more would show axes that vary rarely, and take more memory
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


@dataclass(frozen=True, eq=False)
class ModuleRun:
    """A `Run` that calls the module itself, with nothing of the export in between."""

    caller: Caller
    output_names: Sequence[str]

    def __call__(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        with evaluating(self.caller.module):
            outputs = output_tensors(self.caller.call(self.caller.inputs(feed), origin))
            arrays = [tensor.detach().numpy().copy() for tensor in outputs.values()]
        if len(arrays) != len(self.output_names):
            raise CalibrantError(
                f"On {origin} the module returns {list(outputs)}, but it was exported with {list(self.output_names)}. "
                "Return the same tensors for every batch."
            )
        return dict(zip(self.output_names, arrays, strict=True))

    def flat_data(self, data: Data) -> Data:
        """Further data for the module, such as samples to verify on, as the exported model takes it."""
        if self.caller.is_flat:
            return data
        own, data = find_caller(self.caller.module, data)
        return replace(self.caller, binding=own.binding, unused=own.unused).flat_data(data)


class _Flat(torch.nn.Module):
    """Takes and returns nothing but tensors, as the exporter wants."""

    def __init__(self, caller: Caller) -> None:
        super().__init__()
        self.training = False
        self.model = caller.module
        self._caller = caller

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {spec.name: tensor for spec, tensor in zip(self._caller.specs, tensors, strict=True)}
        return tuple(output_tensors(self._caller.apply(inputs)).values())


@dataclass(frozen=True, eq=False)
class _Export:
    loaded: LoadedModel
    run: ModuleRun
    flaws: Sequence[Flaw]


@dataclass(frozen=True, eq=False)
class _Exporter:
    caller: Caller
    feeds: Sequence[Feed]
    example: Feed  # the largest of them
    output_names: Sequence[str]

    @property
    def name(self) -> str:
        return type(self.caller.module).__name__

    def export(self, free: Mapping[FreeAxis, Axes]) -> _Export:
        model, caller = self._first_that_exports(free)
        inputs = [spec.name for spec in caller.specs]
        outputs = [f"{output}_output" if output in inputs else output for output in self.output_names]
        _rename_ends(model, inputs + outputs)
        loaded = load(model, name=self.name)
        run = ModuleRun(caller, outputs)
        return _Export(loaded, run, list(find_flaws(loaded, run, self.example, free)))

    def batch_axes(self) -> Axes:
        arrays = {name: array for name, array in self.example.items() if array.ndim and name not in self.caller.plain}
        rows = next(map(len, arrays.values()), 0)
        batched = {name: frozenset({0}) for name, array in arrays.items() if len(array) == rows}
        return dict.fromkeys(self.example, frozenset()) | batched

    def varying_axes(self) -> Axes:
        """Those, apart from the batch's, whose size differs between the batches."""
        varying = {}
        for name, batch_axis in self.batch_axes().items():
            rank = self.example[name].ndim
            shapes = [feed[name].shape for feed in self.feeds if feed[name].ndim == rank]
            axes = frozenset(axis for axis in range(rank) if len({shape[axis] for shape in shapes}) > 1)
            varying[name] = axes - batch_axis
        return varying

    def length_axes(self) -> Axes:
        """The varying axes, and the length of tokens even if it is always the same."""
        axes = dict(self.varying_axes())
        for name, array in self.example.items():
            if array.ndim == 2 and name.rpartition(".")[2] in _TOKEN_INPUTS:
                axes[name] |= {1}
        return axes

    def _first_that_exports(self, free: Mapping[FreeAxis, Axes]) -> tuple[ir.Model, Caller]:
        """A module that cannot take a number as a tensor, or cannot have free axes, may still export without."""
        plain = {name: self.example[name] for name in self.caller.plain}
        texts = {name for name, value in plain.items() if value.dtype == object}
        steady = {name for name in plain if all(np.array_equal(feed[name], plain[name]) for feed in self.feeds)}
        switches = {name for name in steady if plain[name].dtype == bool}
        constant_choices = dict.fromkeys([frozenset(texts | switches), frozenset(texts | steady)])
        failures = []
        for axes, constants in product([free, {}], constant_choices):
            caller = self.caller.with_constants(constants)
            try:
                return _exported(caller, self.example, axes), caller
            except Exception as error:  # the exporter raises whatever the module's code does
                failures.append(error)
        cause = str(failures[0].__cause__ or failures[0]).strip().partition("\n")[0]
        raise CalibrantError(
            f"{self.name} could not be exported to ONNX: {cause[:400]} Replace Python branches on tensor values with "
            "torch.where or torch.cond, or export it yourself and pass the file. To stay in PyTorch, use "
            "calibrant.torch.quantize_linear."
        ) from failures[0]


def export(module: torch.nn.Module, data: Data) -> tuple[LoadedModel, Data, ModuleRun]:
    """The model; the data, as that model takes it; and a way to run the module itself."""
    import_extra("onnxscript", "torch")
    caller, data = find_caller(_exportable(module), data)
    data, inspected = forked(data)
    seen = list(islice(batches(caller.flat_data(inspected), caller.specs), _INSPECTED_BATCHES))
    largest = max(seen, key=lambda batch: [array.shape[1:] for array in batch.feed.values()])
    with evaluating(caller.module):
        output_names = list(output_tensors(caller.call(caller.inputs(largest.feed), largest.record.origin)))
    exporter = _Exporter(caller, [batch.feed for batch in seen], largest.feed, output_names)
    if not output_names:
        raise CalibrantError(f"{exporter.name} returns no tensors. Return a tensor, or a tuple or dict of them.")

    wanted = {FreeAxis.BATCH: exporter.batch_axes(), FreeAxis.LENGTH: exporter.length_axes()}
    result = exporter.export(wanted)
    # A model that is right at one size only should refuse the others, where the data allows that.
    fixable = {flaw.size or FreeAxis.BATCH for flaw in result.flaws}
    if any(exporter.varying_axes().values()):
        fixable.discard(FreeAxis.LENGTH)
    if fixable:
        narrower = exporter.export({size: axes for size, axes in wanted.items() if size not in fixable})
        if all(flaw.size for flaw in narrower.flaws):
            result = narrower
    for message in [*(flaw.message for flaw in result.flaws), *fixed_sizes(result.loaded, wanted)]:
        warn(message)
    return result.loaded, result.run.caller.flat_data(data), result.run


def _exportable(module: torch.nn.Module) -> torch.nn.Module:
    """The exported model shares the module's weights, so they must be float32, on the CPU, and stay as they are."""
    check_module(module)
    tensors = [*module.parameters(), *module.buffers()]
    is_float32 = all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point())
    if is_float32 and all(tensor.is_cpu for tensor in tensors) and not mode_changes_weights(module):
        return module
    return copy_for_inference(module).cpu().float()


def _exported(caller: Caller, example: Feed, free: Mapping[FreeAxis, Axes]) -> ir.Model:
    example = dict(example)
    for name, batch_axis in free.get(FreeAxis.BATCH, {}).items():
        if batch_axis and len(example[name]) == 1:  # the exporter takes a size of 1 for a constant
            example[name] = example[name].repeat(2, axis=0)
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for axes in free.values() for axis in axes[spec.name]} for spec in caller.specs
    )
    with evaluating(caller.module), torch.no_grad(), quiet_exporter():
        tensors = tuple(caller.tensors(example).values())
        program = torch.onnx.export(_Flat(caller), tensors, dynamic_shapes=(shapes,) if free else None, verbose=False)
    assert program is not None
    name_nodes_after_modules(program.model)
    return program.model


def name_nodes_after_modules(model: ir.Model) -> None:
    """Put each node's module before its name, so that a report or `--exclude` can speak of "classifier/*"."""
    for node in model.graph.all_nodes():
        # From the outermost module to the node itself. The outermost two are a wrapper and its attribute.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if modules := scopes[2:-1]:
            node.metadata_props[EXPORTERS_NAME] = str(node.name)
            node.name = f"{modules[-1].removeprefix('model.')}/{node.name}"


def _rename_ends(model: ir.Model, names: Sequence[str]) -> None:
    """Name the inputs and then the outputs. An inner value that has such a name gives it up."""
    editor = Editor(model)
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=True):
        holder = editor.values.get(name)
        if holder is not None and holder is not value and holder.name == name:
            holder.name = editor.fresh(name)
        value.name = name


@contextmanager
def quiet_exporter() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
