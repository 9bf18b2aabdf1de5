"""PyTorch modules in, modules out. Needs the `torch` extra."""

from typing import Any

from calibrant.errors import import_extra

import_extra("torch", "torch")

from calibrant.torch.linear import Int8Linear, quantize_linear  # noqa: E402
from calibrant.torch.observer import observe  # noqa: E402
from calibrant.torch.provider import CalibrationDataProvider  # noqa: E402
from calibrant.torch.quantizer import Quantizer  # noqa: E402

__all__ = ["CalibrationDataProvider", "Int8Linear", "Quantizer", "observe", "pt2e_observer", "quantize_linear"]


def pt2e_observer(method: Any = "percentile", **options: Any) -> Any:
    """An observer for a torchao `QuantizationSpec`, which takes its range from one of Calibrant's calibrators.

    Args:
        method: A calibrator, or a calibrator's name.
        options: Further arguments for torchao's `UniformQuantizationObserverBase`, such as `eps`.
    """
    from calibrant.torch.pt2e import Observer

    return Observer.with_args(method=method, **options)
