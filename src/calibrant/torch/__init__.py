"""PyTorch modules in, modules out. Needs the `torch` extra."""

from typing import Any

from calibrant.errors import import_extra
from calibrant.support.files import PathLike

import_extra("torch", "torch")

from calibrant.torch.linear import Int8Linear, quantize_linear  # noqa: E402
from calibrant.torch.observer import observe  # noqa: E402
from calibrant.torch.provider import CalibrationDataProvider  # noqa: E402
from calibrant.torch.quantizer import Quantizer  # noqa: E402

__all__ = [
    "CalibrationDataProvider",
    "Int8Linear",
    "Quantizer",
    "load_compressed",
    "observe",
    "pt2e_observer",
    "quantize_linear",
]


def load_compressed(folder: PathLike, **options: Any) -> Any:
    """A compressed-tensors folder as transformers' model, also where transformers alone cannot load its experts.

    Args:
        folder: The folder, or its name on the Hub.
        options: Further arguments for `AutoModelForCausalLM.from_pretrained`, such as `dtype`.
    """
    from calibrant.llm.compressed import stacked

    return stacked.load_compressed(folder, **options)


def pt2e_observer(method: Any = "percentile", **options: Any) -> Any:
    """An observer for a torchao `QuantizationSpec`, which takes its range from one of Calibrant's calibrators.

    Args:
        method: A calibrator, or a calibrator's name.
        options: Further arguments for torchao's `UniformQuantizationObserverBase`, such as `eps`.
    """
    from calibrant.torch.pt2e import Observer

    return Observer.with_args(method=method, **options)
