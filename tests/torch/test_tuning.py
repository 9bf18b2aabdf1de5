import numpy as np
import pytest
import torch
from torch import nn

import calibrant
from calibrant import CalibrantWarning, Scheme
from calibrant.flow import walk
from calibrant.torch import Quantizer
from tests.support import decibels, normal, session
from tests.torch.modules import INPUTS, closeness

INT4 = Quantizer("minmax", Scheme("int4", granularity="block", block_size=32))
MIXING = torch.tensor(normal(32, 32) * np.geomspace(0.02, 1, 32, dtype="f")[:, None])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 64)
        self.down = nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def plain_mlp():
    layers = [nn.Linear(32, 32, bias=False) for _ in range(8)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]


@pytest.mark.parametrize("make", [plain_mlp, lambda: nn.Sequential(*(Residual() for _ in range(4)))])
def test_eight_layers_are_as_accurate_as_through_onnx(make):
    module = make().eval()
    data = list(torch.randn(8, 128, 32) @ MIXING)
    unseen = torch.randn(1024, 32) @ MIXING
    options = {"weights": "int4", "activations": "none", "block_size": 32, "verify": False}
    as_written = session(calibrant.quantize(module, data, **options), optimize=False)
    through_onnx = as_written.run(None, {"input": unseen.numpy()})[0]
    onnx_db = decibels(module(unseen).detach(), through_onnx)
    assert closeness(module, INT4.quantize_weights(module, data=data), unseen) == pytest.approx(onnx_db, abs=0.05)
    assert onnx_db > closeness(module, INT4.quantize_weights(module), unseen) + 3


def test_spilling_to_disk_changes_nothing(monkeypatch):
    module = nn.Sequential(Residual(), Residual())
    in_memory = INT4.quantize_weights(module, data=INPUTS.split(64))
    monkeypatch.setattr(walk, "MEMORY_BUDGET", 0)
    assert torch.equal(INT4.quantize_weights(module, data=INPUTS.split(64))(INPUTS), in_memory(INPUTS))


def test_every_weight_that_is_rounded_to_nearest_is_named():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("tuned", "idle", "reused", "a", "b")})
            self.parts.b.weight = self.parts.a.weight

        def forward(self, x):
            parts = self.parts
            return parts.b(parts.a(parts.reused(parts.tuned(x)) @ parts.reused.weight))

    module = Mixed()
    with pytest.warns(CalibrantWarning, match="nearest") as caught:
        stored = INT4.quantize_weights(module, data=[INPUTS @ MIXING])
    said = " ".join(str(warning.message) for warning in caught)
    for name, layer in module.parts.items():
        is_nearest = torch.equal(stored.parts[name].weight, INT4.map_float(name, layer.weight))
        assert is_nearest == (name != "tuned")
    assert all(f"parts.{name}" in said for name in ("idle", "reused", "b")) and "parts.tuned" not in said


def llama(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, num_hidden_layers=2, **sizes))


def gpt2(transformers):
    config = transformers.GPT2Config(vocab_size=40, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_language_models_gain_from_data(make):
    import transformers

    module = make(transformers).eval()
    *texts, unseen = torch.randint(40, (7, 8, 32))
    data = [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in texts]

    def accuracy(**options):
        stored = INT4.quantize_weights(module, lambda name, weight: ".h." in name or ".layers." in name, **options)
        return closeness(lambda ids: module(ids).logits, lambda ids: stored(ids).logits, unseen)

    assert accuracy(data=data) > accuracy() + 1
