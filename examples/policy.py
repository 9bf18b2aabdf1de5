"""A robot policy, from its DataLoader to an int8 ONNX file: python examples/policy.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader

import calibrant
from calibrant.torch import CalibrationDataProvider


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = nn.Sequential(
            nn.Conv2d(3, 32, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 128, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.body = nn.Sequential(nn.Linear(7, 64), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 7))

    def forward(self, camera, joints):
        return {"actions": self.head(torch.cat([self.eyes(camera), self.body(joints)], dim=1))}


# Random weights and steps stand in for a trained policy and its recordings.
torch.manual_seed(0)
steps = [{"observation": {"camera": torch.rand(3, 96, 96), "joints": torch.randn(7)}} for _ in range(160)]
provider = CalibrationDataProvider(DataLoader(steps, batch_size=8), ["camera", "joints"], num_calibration_steps=16)

result = calibrant.quantize(Policy(), provider)
result.save("policy.int8.onnx")
print(result)
