"""What the runtimes other than ONNX Runtime share: a model that one refuses is simulated instead, with a warning."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from calibrant.backends.onnx.runnable import OnnxRunnable
from calibrant.data import Batch
from calibrant.evaluate.kernels import Audit
from calibrant.evaluate.runtime import Runtime

_LONGEST_REASON = 400  # characters; the runtimes follow their cause with pages of context


class Refusal(Exception):
    """The runtime does not take the model. The text is its own reason."""


class VendorRunnable(OnnxRunnable):
    """A model whose target's own package is installed. What it inherits is ONNX Runtime's simulation."""

    title: ClassVar[str]  # what messages call the runtime
    module: ClassVar[str]  # the import that it needs

    def refused_runtime(self) -> Runtime:
        """What the model is verified on after a refusal."""
        return replace(super().runtime, advice=f"{self.title} refuses the model.")

    def refused_audit(self, refusal: Refusal, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        """The predicted kernels, with a warning that gives the runtime's reason."""
        reason = re.sub(r"\s+", " ", str(refusal)).strip()[:_LONGEST_REASON].rstrip(".")
        warning = (
            f"REFUSED BY {self.title}: {reason}. The figures are only simulated. If it refuses the float model too, "
            "export that again without what it names; otherwise try other formats, or exclude that layer."
        )
        return replace(super().kernels(reasons, batch), warnings=[warning], runtime=self.refused_runtime())
