"""The `quantization_config` of config.json, which says which layers have which scheme."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from calibrant.core.numerics.blocks import ScaledFormat
from calibrant.llm.compressed.layers import EXPERTS, Survey
from calibrant.llm.compressed.schemes import config_group
from calibrant.llm.container import MatrixRole


def quantization_config(found: Survey, formats: Mapping[str, ScaledFormat], activations: str | None) -> dict[str, Any]:
    """The config of a model.

    Args:
        found: Its matrices.
        formats: The format of each one that is quantized.
        activations: The type that their inputs, but for the experts', are rounded to, if any.
    """
    ignored = set(found.float_modules)
    linear: dict[ScaledFormat, set[str]] = defaultdict(set)
    experts = set()
    for name, layer in found.layers.items():
        if name not in formats:
            ignored |= layer.names
        elif layer.role is MatrixRole.EXPERT:
            experts.add(formats[name])
        else:
            linear[formats[name]] |= layer.names

    is_uniform = len(set(formats.values())) == 1 and not (experts and activations)
    if is_uniform:
        groups = [config_group(next(iter(formats.values())), activations, ["Linear"])]
    else:
        # No group names the class, so that a layer whose name is not found fails to load and gets no other scheme.
        groups = [config_group(scheme, activations, sorted(names)) for scheme, names in linear.items()]
        groups += [config_group(scheme, None, [f"re:{EXPERTS}"]) for scheme in experts]
    storages = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }
