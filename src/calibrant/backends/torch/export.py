"""Exports a module to ONNX, with the dynamic axes that its batches show."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from calibrant.backends.model import Run
from calibrant.backends.onnx.edit import Editor
from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.torch.calling import Caller, evaluating
from calibrant.data import Data, Feed
from calibrant.errors import CalibrantError, import_extra

_INSPECTED_BATCHES = 32


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, caller: Caller) -> None:
        super().__init__()
        self.model, self._caller = module, caller

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in _named_outputs(self._caller.apply(self.model, tensors)))


def export(module: torch.nn.Module, data: Data) -> tuple[LoadedModel, Data, Run]:
    """The model, the data (still whole, even if it was a generator), and a way to run the module itself."""
    import_extra("onnxscript", "torch")
    if any(
        t.device.type != "cpu" or (t.is_floating_point() and t.dtype != torch.float32)
        for t in module.state_dict().values()
        if torch.is_tensor(t)
    ):
        module = copy.deepcopy(module).cpu().float()
    caller = Caller.of(module, data)
    seen = list(islice(caller.batches(again=True), _INSPECTED_BATCHES))
    example = max((batch.feed for batch in seen), key=lambda feed: [array.shape[1:] for array in feed.values()])
    names = [name for name, _ in _named_outputs(caller.call(module, example, seen[0].record.origin))]
    if not names:
        raise CalibrantError(
            f"{type(module).__name__} returns no tensors. Return a tensor, or a tuple or dict of them."
        )
    model = _exported(module, caller, example, [batch.feed for batch in seen])
    editor = Editor(model)
    inputs = [spec.name for spec in caller.specs]
    names = [f"{name}_output" if name in inputs else name for name in names]
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], inputs + names, strict=True):
        if (holder := editor.values.get(name)) is not None and holder is not value and holder.name == name:
            holder.name = editor.fresh(name)
        value.name = name
    source = load(model)
    source.name = type(module).__name__

    def run(feed: Feed, origin: str) -> dict[str, np.ndarray]:
        outputs = _named_outputs(caller.call(module, feed, origin))
        return {name: tensor.detach().numpy() for name, (_, tensor) in zip(names, outputs, strict=True)}

    return source, caller.data, run


def _exported(module: torch.nn.Module, caller: Caller, example: Feed, feeds: list[Feed]) -> ir.Model:
    rows = next((len(array) for array in example.values() if array.ndim), 0)
    batched = {name for name, array in example.items() if array.shape[:1] == (rows,)}
    # The exporter takes a size of 1 for a constant.
    doubled = {name: np.concatenate([a, a]) if rows == 1 and name in batched else a for name, a in example.items()}
    axes = []
    for spec in caller.specs:
        array = example[spec.name]
        varying = {
            i for feed in feeds for i, size in enumerate(feed[spec.name].shape[: array.ndim]) if size != array.shape[i]
        }
        is_text = array.ndim == 2 and spec.name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
        axes.append(varying | ({0} if spec.name in batched else set()) | ({1} if is_text else set()))
    failure: Exception | None = None
    # If the batch axis cannot be free, the module may still export with the sizes that it was shown.
    for feed, dynamic in ((doubled, [dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes]), (example, None)):
        try:
            with evaluating(module), _quiet():
                program = torch.onnx.export(
                    _Flat(module, caller).train(False),
                    tuple(caller.tensors(module, feed)),
                    dynamic_shapes=dynamic and (tuple(dynamic),),
                    verbose=False,
                )
        except Exception as error:  # the exporter raises whatever the module's code does
            failure = failure or error
        else:
            assert program is not None
            return program.model
    cause = next(iter(str((failure and failure.__cause__) or failure).strip().splitlines()), "")
    raise CalibrantError(
        f"{type(module).__name__} could not be exported to ONNX: {cause[:400]} Replace Python branches on tensor "
        "values with torch.where or torch.cond, or export it yourself and pass the file. To stay in PyTorch, use "
        "calibrant.torch.quantize_linear."
    ) from failure


def _named_outputs(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping) or is_dataclass(value) or hasattr(value, "_asdict"):
        parts = (
            value
            if isinstance(value, Mapping)
            else {f.name: getattr(value, f.name) for f in fields(value)}
            if is_dataclass(value)
            else value._asdict()
        )
        for key, part in parts.items():
            yield from _named_outputs(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from _named_outputs(part, f"{name or 'output'}_{index}")


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
