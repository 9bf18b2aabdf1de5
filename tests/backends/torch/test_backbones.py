"""Detectors whose checkpoints name a timm ResNet, against a ResNet that is written out here with timm's names."""

import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from calibrant import CalibrantError
from calibrant.backends.torch.pretrained.backbones import without_timm
from calibrant.backends.torch.pretrained.loading import load_pretrained
from calibrant.hub import find_folder
from tests.hub.folders import make

TINY = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


class Block(nn.Module):
    def __init__(self, inputs, width, stride, is_bottleneck):
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        steps = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if is_bottleneck:
            steps = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.count = len(steps)
        for number, (before, after, side, step) in enumerate(steps, start=1):
            self.add_module(f"conv{number}", nn.Conv2d(before, after, side, step, side // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
        self.downsample = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            projection = nn.Conv2d(inputs, self.outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.outputs))

    def forward(self, given):
        hidden = self.bn1(self.conv1(given))
        for number in range(2, self.count + 1):
            hidden = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(hidden.relu()))
        return (hidden + self.downsample(given)).relu()


def resnet(depths, is_bottleneck):
    model = nn.Sequential()
    model.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    model.bn1 = nn.BatchNorm2d(64)
    model.act1 = nn.ReLU()
    model.maxpool = nn.MaxPool2d(3, 2, 1)
    channels = 64
    for stage, depth in enumerate(depths):
        blocks = nn.Sequential()
        for index in range(depth):
            blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1, is_bottleneck))
            channels = blocks[-1].outputs
        model.add_module(f"layer{stage + 1}", blocks)
    model(torch.randn(2, 3, 64, 64))  # gives every norm statistics of its own
    return model.eval()


@pytest.mark.parametrize(
    ("family", "name", "depths", "is_bottleneck"),
    [("Detr", "resnet50", [3, 4, 6, 3], True), ("TableTransformer", "resnet18", [2, 2, 2, 2], False)],
)
@torch.no_grad()
def test_a_timm_resnet_is_loaded_without_timm(tmp_path, family, name, depths, is_bottleneck):
    config_class = getattr(transformers, f"{family}Config")
    detector = f"{family}ForObjectDetection"
    backbone = resnet(depths, is_bottleneck)
    stand_in = transformers.ResNetConfig(depths=[1], hidden_sizes=[backbone.layer4[-1].outputs])
    getattr(transformers, detector)(config_class(backbone_config=stand_in, **TINY)).save_pretrained(tmp_path)
    weights = {key: value for key, value in load_file(tmp_path / "model.safetensors").items() if "backbone" not in key}
    weights |= backbone.state_dict(prefix="model.backbone.conv_encoder.model.")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    timm = transformers.TimmBackboneConfig(backbone=name, out_indices=[1, 2, 3, 4])
    config_class(backbone_config=timm, architectures=[detector], **TINY).save_pretrained(tmp_path)

    model, missing = load_pretrained(find_folder(tmp_path))
    (loaded,) = [module for module in model.modules() if isinstance(module, transformers.ResNetBackbone)]
    photo = torch.randn(1, 3, 64, 96)
    assert not missing
    torch.testing.assert_close(loaded(photo).feature_maps[-1], backbone(photo), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("differences", [{"backbone": "resnet50d"}, {"output_stride": 16}, {"out_indices": [0, 4]}])
def test_a_backbone_that_computes_something_else_is_left_to_timm(tmp_path, differences):
    timm = transformers.TimmBackboneConfig(**{"backbone": "resnet50", "out_indices": [4]} | differences)
    transformers.DetrConfig(backbone_config=timm).save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    assert without_timm(find_folder(tmp_path)) == {}


@pytest.mark.parametrize(
    ("torchvision", "message"),
    [
        (None, r"torchvision is not installed.*calibrant\[timm\]"),
        ("raise RuntimeError('no nms')", "does not import.*no nms"),
    ],
)
def test_a_timm_model_is_told_what_really_keeps_timm_away(tmp_path, monkeypatch, torchvision, message):
    folder = make(tmp_path / "model", {"config.json": {"pretrained_cfg": {}}, "model.safetensors": ""})
    monkeypatch.setitem(sys.modules, "torchvision", None)
    if torchvision:
        monkeypatch.delitem(sys.modules, "torchvision")
        monkeypatch.syspath_prepend(make(tmp_path / "packages", {"torchvision.py": torchvision}))
    with pytest.raises(CalibrantError, match=message):
        load_pretrained(find_folder(folder))
