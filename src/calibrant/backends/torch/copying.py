"""Copies a module. Unlike `copy.deepcopy`, it copes with computed weights, and with closures over the original."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from calibrant.backends.torch.evaluation import mode_changes_weights
from calibrant.backends.torch.layers import is_weight_hook, python_parts
from calibrant.errors import CalibrantError, warn

Memo = dict[int, Any]
"""`copy.deepcopy`'s record of each copied object's copy, by the original's id."""


def copy_of(module: nn.Module, replacements: Mapping[nn.Module, nn.Module] | None = None) -> nn.Module:
    """A copy in which some parts are replaced. A replacement takes over the forward hooks of its part."""
    replacements = replacements or {}
    memo: Memo = {id(part): replacement for part, replacement in replacements.items()}
    for _, part in python_parts(module):
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            # Such as the weight that weight_norm computes, which PyTorch refuses to copy.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        copied = copy.deepcopy(module, memo)
        for part, replacement in replacements.items():
            replacement.training = part.training
            _copy_forward_hooks(part, replacement, memo)
    except (RuntimeError, TypeError) as error:
        raise CalibrantError(
            f"{type(module).__name__} cannot be copied: {error} Remove that attribute, or define __deepcopy__."
        ) from error

    for _, part in python_parts(copied):
        holders: list[dict[Any, Any]] = [vars(part), part._forward_pre_hooks, part._forward_hooks]
        for holder in holders:
            for key, value in list(holder.items()):
                if isinstance(value, FunctionType):
                    holder[key] = _bound_to_copy(value, memo)
        if parametrize.is_parametrized(part):
            # Parametrizations are properties of a class made for this one layer, which the original must keep.
            kind = type(part)
            part.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
    return copied


def with_settled_weights(module: nn.Module) -> nn.Module:
    """The module, or a copy in eval mode if its weights are others there. Quantized weights cannot follow a mode."""
    if not mode_changes_weights(module):
        return module
    warn(
        f"The train() of {type(module).__name__} or of a part of it changes weights, which it cannot do to quantized "
        "ones. The copy is in eval mode: leave it so."
    )
    return copy_for_inference(module)


def copy_for_inference(module: nn.Module) -> nn.Module:
    copied = copy_of(module)
    with torch.no_grad():
        copied.eval()
    return copied


def _copy_forward_hooks(part: nn.Module, replacement: nn.Module, memo: Memo) -> None:
    for key, hook in part._forward_pre_hooks.items():
        if not is_weight_hook(hook):
            with_kwargs = key in part._forward_pre_hooks_with_kwargs
            replacement.register_forward_pre_hook(copy.deepcopy(hook, memo), with_kwargs=with_kwargs)
    for key, hook in part._forward_hooks.items():
        replacement.register_forward_hook(
            copy.deepcopy(hook, memo),
            with_kwargs=key in part._forward_hooks_with_kwargs,
            always_call=key in part._forward_hooks_always_called,
        )


def _bound_to_copy(function: FunctionType, memo: Memo) -> FunctionType:
    """A lambda or inner function that refers to the original module or a piece of it, made to refer to the copy."""
    old_cells = function.__closure__ or ()
    cells = tuple(_cell_of_copy(cell, memo) for cell in old_cells)
    if all(cell is old for cell, old in zip(cells, old_cells, strict=True)):
        return function
    bound = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    bound.__kwdefaults__ = function.__kwdefaults__
    vars(bound).update(vars(function))
    return bound


def _cell_of_copy(cell: CellType, memo: Memo) -> CellType:
    with suppress(KeyError, ValueError):  # it holds something else, or nothing yet
        return CellType(memo[id(cell.cell_contents)])
    return cell
