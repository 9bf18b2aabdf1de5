"""Exports a checkpoint's graphs, and refuses any that is not the model at sizes which the exporter did not see."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch.utils._pytree import tree_map
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import get_leaf_tensors

from calibrant.backends.onnx.save import save
from calibrant.backends.onnx.session import Session
from calibrant.backends.torch.export import name_nodes_after_modules, quiet_exporter
from calibrant.backends.torch.export_check import difference
from calibrant.backends.torch.pretrained.graphs import GraphToExport, graphs_of
from calibrant.backends.torch.pretrained.loading import load_pretrained, quiet_transformers, refusing
from calibrant.backends.torch.pretrained.merging import merge_decoders
from calibrant.backends.torch.pretrained.samples import Inputs, samples_for
from calibrant.data import Feed
from calibrant.errors import CalibrantError, some_names
from calibrant.hub import GraphRole, ModelFolder
from calibrant.support.progress import track

_SYMBOL = re.compile(r"\bs\d+\b")  # how PyTorch names a free size


def export_checkpoint(folder: ModelFolder, destination: Path) -> dict[GraphRole, Path]:
    """Write the model's graphs into the folder `destination`, and return their files."""
    with torch.no_grad(), quiet_transformers(), quiet_exporter():
        model, missing = load_pretrained(folder)
        with refusing(folder, "exported"):
            graphs = graphs_of(model, samples_for(model, folder))
            exported = {}
            for role, graph in track(graphs.items(), "Exporting", len(graphs)):
                if missing:
                    _check_unused(missing, graph, folder.name)
                exported[role] = _traced(graph, role)
                _check(exported[role], graph, folder.name)
    if GraphRole.DECODER in exported:
        exported[GraphRole.DECODER_MERGED] = merge_decoders(
            exported.pop(GraphRole.DECODER), exported.pop(GraphRole.DECODER_WITH_PAST)
        )
    files = {role: destination / f"{role}.onnx" for role in exported}
    for role, file in files.items():
        save(exported[role], file)
    return files


def _check_unused(missing: Sequence[str], graph: GraphToExport, name: str) -> None:
    """The weights that a checkpoint lacks are NaN, which reaches any output that depends on them."""
    if any(np.isnan(array).any() for array in _arrays(graph.module(**graph.samples[1])).values()):
        raise CalibrantError(
            f"{name} lacks weights that its outputs depend on, among {some_names(missing, most=4)}. "
            "Check that 'architectures' in its config.json names the model that was trained."
        )


def _traced(graph: GraphToExport, role: GraphRole) -> ir.Model:
    config = OnnxConfig(dynamic_shapes=tree_map(_free_axes, *graph.samples))
    with redirect_stdout(io.StringIO()):  # it prints each of its steps
        model, _ = OnnxExporter().export_program(graph.module, dict(graph.samples[0]), config)
    _name_axes(model, role)
    name_nodes_after_modules(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # it has stack traces, with this machine's paths
    return model


def _free_axes(*tensors: torch.Tensor) -> dict[int, object]:
    """Those whose size differs between the samples of one input."""
    sizes = zip(*(tensor.shape for tensor in tensors), strict=True)
    return {axis: torch.export.Dim.AUTO for axis, seen in enumerate(sizes) if len(set(seen)) > 1}


def _name_axes(model: ir.Model, role: GraphRole) -> None:
    """Replace the exporter's symbols, such as s77, by optimum's names, from which its users size their inputs."""
    has_cache = any(str(value.name).startswith("past_key_values.") for value in model.graph.inputs)
    names: dict[str, str] = {}
    batches = {value.name: str(value.shape[0]) for value in model.graph.inputs if value.shape}
    if {"input_ids", "pixel_values"} <= batches.keys():
        names = {batches["input_ids"]: "text_batch_size", batches["pixel_values"]: "image_batch_size"}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if _SYMBOL.fullmatch(str(size)):
                names.setdefault(str(size), _axis_name(str(value.name), axis, role, has_cache))
    for value in (*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([_renamed(size, names) for size in value.shape])


def _axis_name(name: str, axis: int, role: GraphRole, has_cache: bool) -> str:
    if axis == 0:
        return "batch_size"
    if name == "pixel_values":
        return "height" if axis == 2 else "width"
    if name == "pixel_mask":
        return "mask_height" if axis == 1 else "mask_width"
    if name == "attention_mask" and has_cache:
        return "total_sequence_length"
    if role is GraphRole.MODEL:
        return "past_sequence_length" if name.startswith("past_key_values.") else "sequence_length"
    if role is GraphRole.ENCODER or name.startswith("encoder_"):
        return "encoder_sequence_length"
    if name.startswith("past_key_values."):
        return "encoder_sequence_length" if ".encoder." in name else "past_decoder_sequence_length"
    return "decoder_sequence_length"


def _renamed(size: int | ir.SymbolicDim, names: dict[str, str]) -> int | str | None:
    if isinstance(size, int):
        return size
    return size.value and _SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), size.value)


def _check(exported: ir.Model, graph: GraphToExport, name: str) -> None:
    session = Session.of(exported, name, level="none")
    for sample in graph.samples[1:]:
        feed = _arrays(sample)
        expected = _arrays(graph.module(**sample))
        if problem := difference(session, lambda feed, origin, outputs=expected: outputs, feed):  # type: ignore[misc]
            first, array = next(iter(feed.items()))
            raise CalibrantError(
                f"The export of {name} is wrong where {first} has the shape {array.shape}: {problem}. "
                "Export it to ONNX yourself and give that folder, or pass the module itself in Python."
            )


def _arrays(tensors: Inputs) -> Feed:
    return {name: tensor.numpy() for name, tensor in get_leaf_tensors(tensors).items()}
