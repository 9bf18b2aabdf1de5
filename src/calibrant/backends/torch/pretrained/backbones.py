"""Loads the ResNet backbones of DETR and its relatives as transformers' own ResNet, and not as timm's.

The two compute the same. timm needs torchvision, which is large and imports only beside one build of PyTorch.
"""

from __future__ import annotations

from typing import Any

import transformers

from calibrant.hub import ModelFolder

_DETECTORS = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")
# timm's name: the kind of block, how many each stage has, and each stage's output channels
_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2], [64, 128, 256, 512]),
    "resnet34": ("basic", [3, 4, 6, 3], [64, 128, 256, 512]),
    "resnet50": ("bottleneck", [3, 4, 6, 3], [256, 512, 1024, 2048]),
    "resnet101": ("bottleneck", [3, 4, 23, 3], [256, 512, 1024, 2048]),
}
_FULL_STRIDE = 32  # a smaller one means dilated convolutions, which transformers' ResNet lacks


def without_timm(folder: ModelFolder) -> dict[str, Any]:
    """The arguments of `from_pretrained` that replace a plain timm ResNet. There are none for any other model."""
    if folder.config.get("model_type") not in _DETECTORS:
        return {}
    config = transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    backbone = config.backbone_config
    if backbone.model_type != "timm_backbone" or backbone.backbone not in _RESNETS:
        return {}
    reads_the_stem = min(index % 5 for index in backbone.out_indices) == 0  # timm gives it before its pooling
    if reads_the_stem or backbone.output_stride not in (None, _FULL_STRIDE):
        return {}
    block, depths, widths = _RESNETS[backbone.backbone]
    config.backbone_config = transformers.ResNetConfig(
        num_channels=backbone.num_channels,
        layer_type=block,
        depths=depths,
        hidden_sizes=widths,
        out_indices=list(backbone.out_indices),
    )
    return {"config": config, "key_mapping": _renaming()}


def _renaming() -> dict[str, str]:
    """Regular expressions for timm's names, and transformers' names for them."""
    names = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    in_a_block = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for index in range(3):
        in_a_block[f"conv{index + 1}"] = f"layer.{index}.convolution"
        in_a_block[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for theirs, ours in in_a_block.items():
            names[rf"\.model\.layer{stage + 1}\.(\d+)\.{theirs}\."] = (
                rf".model.encoder.stages.{stage}.layers.\1.{ours}."
            )
    return names
