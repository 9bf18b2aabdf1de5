"""What Calibrant needs to know about PyTorch's layers."""

import numpy as np
import torch
import xxhash

from calibrant.stats.summary import as_float32


def is_transposed_linear(module: torch.nn.Module) -> bool:
    """Hugging Face's Conv1D is a linear layer whose weight is (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def linear_layers(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Those with a `forward` of their own are left out, since they may do more."""
    return {
        name: part
        for name, part in module.named_modules()
        if type(part).forward is torch.nn.Linear.forward or is_transposed_linear(part)
    }


def matrix_of(layer: torch.nn.Module) -> np.ndarray:
    weight = as_float32(layer.weight)
    return weight.T if is_transposed_linear(layer) else weight


def fingerprint(module: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in module.named_parameters():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"torch:{digest.hexdigest()}"
