"""An observer for torchao's `prepare_pt2e` and `convert_pt2e`."""

from typing import Any

import torch

from calibrant.backends.torch.counting import summarize_tensor
from calibrant.core.calibrators import Calibrator, as_calibrator, checked_range
from calibrant.core.numerics import Scheme, scale_and_zero_point
from calibrant.core.stats import ActivationStats, add_summary
from calibrant.errors import CalibrantError

try:
    from torchao.quantization.pt2e.observer import UniformQuantizationObserverBase
except ImportError as error:
    raise CalibrantError(f"This needs torchao, which did not import ({error}). Run: pip install torchao") from error


class Observer(UniformQuantizationObserverBase):
    """Counts the tensors that pass through it. torchao makes one for each quantizer, with the spec's options."""

    def __init__(self, method: Calibrator | str, dtype: torch.dtype = torch.uint8, **options: Any) -> None:
        options = {name: value for name, value in options.items() if value is not None and name != "ch_axis"}
        super().__init__(dtype=dtype, **options)
        if self.qscheme not in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            raise CalibrantError(f"This observer is per tensor, not {self.qscheme}. Keep torchao's own for weights.")
        self.method = as_calibrator(method)
        self.stats = ActivationStats()

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        add_summary(self.stats, summarize_tensor(tensor))
        return tensor

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.stats.count:
            raise CalibrantError(
                "An observer saw no values. Run the prepared module on some batches before converting it."
            )
        symmetric = self.qscheme == torch.per_tensor_symmetric
        low, high = checked_range(self.method, self.stats, self._nearest_scheme(symmetric), "an observed tensor")
        scale, zero_point = scale_and_zero_point(low, high, (self.quant_min, self.quant_max), symmetric)
        return torch.tensor([float(scale)]), torch.tensor([int(zero_point)])

    def _nearest_scheme(self, symmetric: bool) -> Scheme:
        """torchao allows any range of codes. The calibrator is told of a scheme with about as many."""
        levels = self.quant_max - self.quant_min + 1
        kind = "int" if self.quant_min < 0 else "uint"
        if levels <= 2**4:
            return Scheme("int4", symmetric=symmetric)
        if levels <= 2**8:
            return Scheme(f"{kind}8", symmetric=symmetric, reduce_range=levels <= 2**7)
        return Scheme(f"{kind}16", symmetric=symmetric)
