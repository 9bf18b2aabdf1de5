"""The `quantization_config` of config.json, which says which layers have which scheme."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.llm.compressed.layers import EXPERTS, Survey
from calibrant.llm.container import MatrixRole

_INT8_FOR_EACH_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}


def quantization_config(found: Survey, formats: Mapping[str, IntegerBlocks], rounds_inputs: bool) -> dict[str, Any]:
    """The config of a model.

    Args:
        found: Its matrices.
        formats: The format of each one that is quantized.
        rounds_inputs: Whether their inputs, but for the experts', are rounded to int8 too.
    """
    ignored = set(found.float_modules)
    linear: dict[IntegerBlocks, set[str]] = defaultdict(set)
    experts = set()
    for name, layer in found.layers.items():
        if name not in formats:
            ignored |= layer.names
        elif layer.role is MatrixRole.EXPERT:
            experts.add(formats[name])
        else:
            linear[formats[name]] |= layer.names

    is_uniform = len(set(formats.values())) == 1 and not (experts and rounds_inputs)
    if is_uniform:
        groups = [_group(next(iter(formats.values())), ["Linear"], rounds_inputs)]
    else:
        # No group names the class, so that a layer whose name is not found fails to load and gets no other scheme.
        groups = [_group(scheme, sorted(names), rounds_inputs) for scheme, names in linear.items()]
        groups += [_group(scheme, [f"re:{EXPERTS}"], rounds_inputs=False) for scheme in experts]
    storages = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _group(scheme: IntegerBlocks, targets: list[str], rounds_inputs: bool) -> dict[str, Any]:
    weights = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if scheme.block_size else "channel",
        "group_size": scheme.block_size,
        "dynamic": False,
    }
    return {
        "targets": targets,
        "format": "int-quantized" if rounds_inputs else "pack-quantized",
        "weights": weights,
        "input_activations": _INT8_FOR_EACH_TOKEN if rounds_inputs else None,
    }
