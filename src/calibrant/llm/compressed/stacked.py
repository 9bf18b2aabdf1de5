"""Packed experts for a checkpoint that stores its experts stacked.

The format packs only matrices, so each expert's are written apart, under the names that vLLM reads. transformers
stacks them again only where it has a rule for the family. Without one it would leave the experts random, so such a
folder's config makes `from_pretrained` fail, and `load_compressed` adds the rule. The same goes for experts in NVFP4,
whose global scales transformers leaves out.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from calibrant.hub import find_folder
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stacks import LoadingRules, Stack, skeleton, stacking_rules, with_separate_experts
from calibrant.llm.checkpoint.stored import StoredTensor, tensors_of
from calibrant.llm.compressed.granite import as_mixtral, has_equal_mixtral
from calibrant.llm.compressed.in_vllm import FAMILIES_WITH_STACKS_ONLY
from calibrant.llm.compressed.schemes import LARGEST_NVFP4
from calibrant.support.files import PathLike

# transformers refuses a fusion that it does not know, and quotes its name. vLLM does not read the key.
GUARD = "fusion_config"
GUARD_VALUE = {"packed experts. Load this folder with calibrant.torch.load_compressed, or in vLLM": True}

_EXPERTS_GLOBAL_SCALE = re.compile(r"\.experts\.(\d+)\..*weight_global_scale$")


def with_packable_experts(files: CheckpointFiles, stacks: Mapping[str, Stack]) -> CheckpointFiles:
    """The checkpoint as its folder is written. `stacks` are its `stored_stacks`."""
    if not stacks or files.config.model_type in FAMILIES_WITH_STACKS_ONLY:
        return files
    separate = with_separate_experts(files, stacks)
    return as_mixtral(separate) if has_equal_mixtral(files) else separate


def load_compressed(folder: PathLike, **options: Any) -> Any:
    """See `calibrant.torch.load_compressed`."""
    found = find_folder(folder, checkpoint=True)
    path = found.path
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if getattr(config, GUARD, None) != GUARD_VALUE:
        return transformers.AutoModelForCausalLM.from_pretrained(path, **options)
    model = skeleton(config)
    key = type(model).__name__
    own = get_checkpoint_conversion_mapping(key) or get_checkpoint_conversion_mapping(model.config.model_type) or []
    register_checkpoint_conversion_mapping(key, [*own, *stacking_rules(model)], overwrite=True)
    try:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(path, **{GUARD: {}, **options})
    finally:
        register_checkpoint_conversion_mapping(key, own, overwrite=True)
    _apply_global_scales(loaded, LoadingRules(model), tensors_of(found))
    return loaded


def _apply_global_scales(loaded: Any, rules: LoadingRules, tensors: Mapping[str, StoredTensor]) -> None:
    """One expert's matrices share a global scale. A transformers that applies it leaves them too small for a second."""
    scales = {}
    for name, tensor in tensors.items():
        if expert := _EXPERTS_GLOBAL_SCALE.search(name):
            stack, _ = rules.destination(name.removesuffix("_global_scale"))
            scales[stack, int(expert[1])] = float(tensor.read()[0])
    matrices = [(loaded.get_parameter(stack).data[number], scale) for (stack, number), scale in scales.items()]
    if any(float(matrix.abs().max()) * scale > LARGEST_NVFP4 for matrix, scale in matrices):
        for matrix, scale in matrices:
            matrix /= scale
