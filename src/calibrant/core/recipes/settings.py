"""`Settings`: all that a recipe can say about one operator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from calibrant.core.calibrators import CALIBRATORS, Calibrator, as_calibrator
from calibrant.core.numerics import FORMATS
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.numerics.scheme import GRANULARITIES
from calibrant.errors import CalibrantError, choose
from calibrant.support.validation import one_of, validated

AUTO = "auto"
DYNAMIC = "dynamic"  # activations get their range at run time
NVFP4 = "nvfp4"  # only a language model's checkpoint takes it
NONE = "none"  # activations stay float

# The steps of the method "auto". Each is a setting that switches it off.
ALGORITHMS = (
    "clipping",
    "smoothing",
    "equalization",
    "row_scaling",
    "error_feedback",
    "bias_correction",
    "mixed_precision",
)

MAX_BLOCK_SIZE = 1 << 20


def normalized_keys(table: Any) -> dict[str, Any]:
    """A table from a file, with `Block-Size` and the like spelt as in Python."""
    checked = validated(dict[str, Any], table)
    return {key.strip().lower().replace("-", "_"): value for key, value in checked.items()}


def _as_method(method: Any) -> Calibrator | str:
    """From a name, a calibrator, or a table with a calibrator's name and settings."""
    if isinstance(method, str) and method.strip().lower() == AUTO:
        return AUTO
    if not isinstance(method, dict):
        return as_calibrator(method, (AUTO,))
    options = normalized_keys(method)
    calibrator: Any = as_calibrator(str(options.pop("name", "")))
    try:
        return replace(calibrator, **options)
    except TypeError as error:
        raise CalibrantError(
            f"The method {calibrator!r} does not take {options}. Check the names and types."
        ) from error


def method_document(method: Any) -> Any:
    """The method as a recipe file holds it. A user's own calibrator can only be named."""
    for name, kind in CALIBRATORS.items():
        if type(method) is kind:
            return {"name": name, **asdict(method)}  # type: ignore[call-overload]
    return str(method)


Method = Annotated[Any, BeforeValidator(_as_method)]
WeightFormat = Annotated[str, one_of("value for weights:", lambda: [*FORMATS, *GGUF_TYPES, NVFP4])]
ActivationFormat = Annotated[str, one_of("value for activations:", lambda: [AUTO, *FORMATS, NVFP4, DYNAMIC, NONE])]
Granularity = Annotated[str, one_of("value for granularity:", lambda: GRANULARITIES)]
BlockSize = Annotated[StrictInt, Field(ge=2, le=MAX_BLOCK_SIZE)]


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the target. `Recipe` documents each field."""

    exclude: StrictBool = False
    method: Method = AUTO
    weights: WeightFormat | None = None
    activations: ActivationFormat = AUTO
    granularity: Granularity | None = None
    block_size: BlockSize | None = None
    symmetric_weights: StrictBool | None = None
    symmetric_activations: StrictBool | None = None
    reduce_range: StrictBool | None = None
    embeddings: StrictBool = True
    clipping: StrictBool = True
    smoothing: StrictBool = True
    shifting: StrictBool = True  # accepted, since stored recipes have it, and without effect
    equalization: StrictBool = True
    row_scaling: StrictBool = True
    error_feedback: StrictBool = True
    bias_correction: StrictBool = True
    mixed_precision: StrictBool = True

    @property
    def is_auto(self) -> bool:
        """Whether the method is "auto". With a calibrator, none of its steps is taken."""
        return self.method == AUTO


def checked_changes(given: Mapping[str, Any]) -> dict[str, Any]:
    """Some of the settings, with their names and values as `Settings` holds them."""
    names = [field.name for field in fields(Settings)]
    changes = {choose("setting", name, names): value for name, value in given.items()}
    if not changes:
        return {}
    settings = validated(Settings, changes)
    return {name: getattr(settings, name) for name in changes}
