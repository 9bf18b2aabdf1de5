"""Finds a module's linear layers, and reads their weights."""

from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from calibrant.core.numerics.arrays import product
from calibrant.core.stats import as_float32
from calibrant.errors import CalibrantError, some_names, warn

# PyTorch's own pre-hooks that compute a layer's weight before each call, and the functions that install them.
WEIGHT_HOOKS = {WeightNorm: "weight_norm", SpectralNorm: "spectral_norm", BasePruningMethod: "prune"}
UNKNOWN_HOOK = "a hook"

TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# Of all parameters. Any lower, and every class token and table of positions would get a warning.
_NOTABLE_SHARE = 0.05


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D is a linear layer whose weight is (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    """Whether it only multiplies by its weight and adds its bias. One with a `forward` of its own may do more."""
    has_usual_forward = type(module).forward is nn.Linear.forward or is_transposed_linear(module)
    return has_usual_forward and "forward" not in vars(module)


def has_usual_weight(module: nn.Module) -> bool:
    """Whether it is a linear, convolution or embedding layer."""
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS, *TABLES)) or is_transposed_linear(module)


def other_matrices(module: nn.Module) -> list[str]:
    """The matrices outside such layers, as in an LSTM or in fused experts, if together they are large."""
    layers = [part for _, part in python_parts(module) if has_usual_weight(part)]
    usual = {parameter for layer in layers for parameter in layer.parameters()}
    sizes = {name: each.numel() for name, each in module.named_parameters() if each.ndim > 1 and each not in usual}
    total = sum(parameter.numel() for parameter in module.parameters())
    return list(sizes) if sum(sizes.values()) > _NOTABLE_SHARE * total else []


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """By their names in the module. The module's own name is empty."""
    return {name: part for name, part in python_parts(module) if is_linear(part)}


def python_parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module and all within it, by name, except for TorchScript, which can neither be watched nor changed."""
    return ((name, part) for name, part in module.named_modules() if not isinstance(part, torch.jit.ScriptModule))


def output_axis(layer: nn.Module) -> int:
    """The axis of a linear layer's weight that holds its outputs."""
    return 1 if is_transposed_linear(layer) else 0


def matrix_of(layer: nn.Module) -> np.ndarray:
    """A linear layer's weight as (outputs, inputs)."""
    return np.moveaxis(as_float32(layer.weight), output_axis(layer), 0)


def linear(given: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """What a linear layer computes, without gradients, by the fastest product."""
    if not (matrix.is_cpu and matrix.dtype == torch.float32 and given.numel()):
        return nn.functional.linear(given, matrix, bias)
    rows = product(given.detach().reshape(-1, given.shape[-1]), matrix.detach().T)
    outputs = rows.reshape(*given.shape[:-1], len(matrix))
    return outputs if bias is None else outputs.add_(bias)


def is_weight_hook(hook: object) -> bool:
    return isinstance(hook, tuple(WEIGHT_HOOKS))


def weight_computed_by(layer: nn.Module) -> str | None:
    """What computes a layer's weight anew for each call, or None if the weight is simply stored."""
    if parametrize.is_parametrized(layer, "weight"):
        first = next(layer.get_submodule("parametrizations.weight").children())
        for kind, name in WEIGHT_HOOKS.items():
            if type(first).__name__.endswith(kind.__name__):
                return f"the parametrization {name}"
        return f"the parametrization {type(first).__name__}"
    if "weight" not in vars(layer):
        return None
    for hook in layer._forward_pre_hooks.values():
        for kind, name in WEIGHT_HOOKS.items():
            if isinstance(hook, kind):
                return name
    return UNKNOWN_HOOK if layer._forward_pre_hooks else None


def check_module(module: object) -> None:
    """Refuse a module that cannot be called, watched and copied."""
    if not isinstance(module, nn.Module):
        raise CalibrantError(f"Give a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise CalibrantError(
            "This module is TorchScript, whose layers can neither be watched nor replaced. Pass the module from "
            "before torch.jit.script or torch.jit.trace, or export it to ONNX yourself and pass the file."
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise CalibrantError(f"{name} belongs to a lazy layer, and has no values yet. Call the module once.")
        if tensor.is_meta:
            raise CalibrantError(f"{name} is on the meta device, and has no values. Load the module's weights.")


def warn_of_scripted_parts(module: nn.Module) -> None:
    scripted = [
        name
        for name, part in module.named_modules()
        if isinstance(part, torch.jit.ScriptModule) and list(part.parameters(recurse=False))
    ]
    if scripted:
        warn(f"The weights of {some_names(scripted)} are in TorchScript, and stay float. Pass them unscripted.")


def fingerprint(module: nn.Module) -> str:
    """Of the parameters' names and values. Stored statistics hold it, so it must not change."""
    digest = xxhash.xxh3_128()
    for name, tensor in module.named_parameters():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"torch:{digest.hexdigest()}"
