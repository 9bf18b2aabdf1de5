import copy
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn.utils import parametrizations, prune

from calibrant import CalibrantError, CalibrantWarning, MinMax, Scheme
from calibrant.torch import Quantizer
from tests.support import normal
from tests.torch.modules import INPUTS, Adapted, closeness, integer_copy

INT8 = Quantizer(MinMax(), Scheme("int8", symmetric=True))
INT4 = Quantizer(MinMax(), Scheme("int4", granularity="block", block_size=16))


@pytest.mark.parametrize(
    ("values", "symmetric", "scale", "offset", "codes"),
    [
        ([-1.8, -1, 0, 0.5], True, 0.014173228, 0, [-127, -71, 0, 35]),
        ([2, 1, 2, 3, 4, 5], False, 5 / 255, -128, [-26, -77, -26, 25, 76, 127]),
        ([-1.8, -1, 0, 0.5], False, 0.009019608, 72, [-128, -39, 72, 127]),  # Burn truncates the offset to 71
    ],
)
def test_burns_vectors(values, symmetric, scale, offset, codes):
    mapped = Quantizer(MinMax(), Scheme("int8", symmetric=symmetric)).map_float(
        "w", torch.tensor(values, dtype=torch.float32)
    )
    np.testing.assert_allclose(mapped, (np.array(codes) - offset) * scale, atol=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("uint8"),
        Scheme("int8", symmetric=True, granularity="channel"),
        Scheme("int16", granularity="channel", axis=1),
        Scheme("int4", granularity="block", block_size=16),
        Scheme("fp8"),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_stored_weights_are_the_mapped_ones_and_survive_safetensors(scheme, method, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        module = nn.ModuleDict(
            {
                "table": nn.Embedding(9, 33),
                "conv": nn.Conv2d(3, 4, 3),
                "head": nn.Linear(33, 9),
                "norm": nn.LayerNorm(33),
            }
        )
        module["head"].weight = module["table"].weight
        return module

    module, quantizer = make(0), Quantizer(method, scheme)
    before, stored = copy.deepcopy(module.state_dict()), quantizer.quantize_weights(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert sorted(name for name, _ in stored.named_parameters()) == [
        "conv.bias",
        "head.bias",
        "norm.bias",
        "norm.weight",
    ]
    codes = stored["head"].parametrizations.weight.original
    assert codes is stored["table"].parametrizations.weight.original
    assert codes.nbytes == 9 * -(-33 * scheme.format.bits // 8)
    save_model(stored, tmp_path / "q.safetensors")
    loaded = quantizer.quantize_weights(make(1))
    load_model(loaded, tmp_path / "q.safetensors")
    for name in ("table", "conv", "head"):
        assert torch.equal(loaded[name].weight, quantizer.map_float(name, module[name].weight))


def test_a_filter_and_a_subclass_decide_what_changes(net):
    class Own(Quantizer):
        def map_float(self, name, tensor):
            return tensor if name == "0.weight" else super().map_float(name, tensor)

        def map_int(self, name, tensor):
            return tensor + 7

    stored = Own(MinMax(), Scheme()).quantize_weights(net, filter=lambda name, _: not name.startswith("1."))
    assert sorted(name for name, _ in stored.named_parameters()) == ["0.weight", "1.bias", "1.weight"]
    assert (stored[1].num_batches_tracked, net[1].num_batches_tracked) == (7, 0)
    assert 30 < closeness(net, stored) < 70
    flags = torch.tensor([True])
    assert INT8.map_bool("b", flags) is INT8.map_int("i", flags) is flags


def test_data_improves_4_bit_weights(net):
    inputs = INPUTS @ torch.tensor(normal(32, 32) * np.geomspace(0.02, 1, 32, dtype="f")[:, None])
    quantizer = Quantizer(MinMax(), Scheme("int4", granularity="block", block_size=32))
    nearest, tuned = quantizer.quantize_weights(net), quantizer.quantize_weights(net, data=inputs[:200].split(50))
    assert closeness(net, tuned, inputs[200:]) > closeness(net, nearest, inputs[200:]) + 2


@pytest.mark.parametrize("scheme", [Scheme("int4", granularity="block", block_size=5), Scheme(granularity="channel")])
def test_each_group_gets_the_calibrators_range_for_its_own_values(scheme):
    class HalfOfPeak:
        def compute_range(self, stats, scheme):
            return stats.min_val / 2, stats.max_val / 2

    weight = INPUTS[:3, :12]
    length = 5 if scheme.granularity == "block" else 12
    alone = Quantizer(HalfOfPeak(), Scheme(scheme.dtype))
    expected = [torch.cat([alone.map_float("w", group) for group in row.split(length)]) for row in weight]
    assert torch.equal(Quantizer(HalfOfPeak(), scheme).map_float("w", weight), torch.stack(expected))


@pytest.mark.parametrize("scheme", [INT4.scheme, Scheme(granularity="channel", axis=1), Scheme("uint8")], ids=str)
@pytest.mark.parametrize("is_saved_tuned", [True, False])
def test_states_with_and_without_data_load_into_each_other(scheme, is_saved_tuned, tmp_path):
    from transformers.pytorch_utils import Conv1D

    module = nn.Sequential(Conv1D(32, 32), Conv1D(48, 32), nn.Linear(48, 8))
    quantizer = Quantizer("minmax", scheme)
    tuned = quantizer.quantize_weights(module, data=[INPUTS * torch.logspace(-1, 1, 32)])
    nearest = quantizer.quantize_weights(module)
    saved, loaded = (tuned, nearest) if is_saved_tuned else (nearest, tuned)
    save_model(saved, tmp_path / "q.safetensors")
    load_model(loaded, tmp_path / "q.safetensors")
    assert torch.equal(loaded(INPUTS), saved(INPUTS))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Scheme("uint8"), Scheme("int8")),
        (Scheme("int4", granularity="block", block_size=16), Scheme("int4", granularity="block", block_size=20)),
    ],
)
def test_a_state_of_another_scheme_is_refused_though_its_shapes_fit(saved, loaded):
    layer = nn.Linear(32, 8)
    state = Quantizer("minmax", saved).quantize_weights(layer).state_dict()
    with pytest.raises(CalibrantError, match="another scheme"):
        Quantizer("minmax", loaded).quantize_weights(layer).load_state_dict(state)


def test_a_4_bit_float_is_not_stored_as_int4(monkeypatch):
    import ml_dtypes

    from calibrant.core.numerics.formats import FORMATS, FloatFormat

    monkeypatch.setitem(FORMATS, "fp4", FloatFormat("fp4", ml_dtypes.float4_e2m1fn, opset=23))
    with pytest.raises(CalibrantError, match="cannot compute with fp4"):
        Quantizer("minmax", Scheme("fp4")).quantize_weights(nn.Linear(32, 8))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (nn.utils.weight_norm, "weight_norm"),
        (parametrizations.spectral_norm, "spectral_norm"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "prune"),
    ],
)
def test_computed_weights_are_kept_and_named(wrap, name):
    module = nn.Sequential(wrap(nn.Linear(32, 32)), nn.Linear(32, 8)).eval()
    with pytest.warns(CalibrantWarning, match=f"'0' are left as they are.*{name}"):
        stored = INT8.quantize_weights(module)
    assert 30 < closeness(module, stored) < 80


def test_a_layer_with_another_parametrization_is_left_as_it_was():
    layer = nn.utils.parametrize.register_parametrization(nn.Linear(32, 8), "bias", nn.Tanh())
    assert 30 < closeness(layer, INT8.quantize_weights(layer)) < 80
    assert isinstance(layer.weight, nn.Parameter) and "weight" not in vars(type(layer))


def test_an_adapter_is_folded_before_its_weight_is_stored():
    module = Adapted()
    with pytest.warns(CalibrantWarning, match="eval mode"):
        stored = INT8.quantize_weights(module)
    assert 30 < closeness(module, stored.eval()) < 80


def test_a_module_that_cannot_be_copied_is_refused(net):
    net.lock = threading.Lock()
    with pytest.raises(CalibrantError, match=r"cannot be copied.*lock"):
        INT8.quantize_weights(net)


def test_large_matrices_that_stay_float_are_named():
    module = nn.Sequential(nn.Linear(32, 32), nn.GRUCell(32, 32))
    for job in (INT8.quantize_weights, integer_copy):
        with pytest.warns(CalibrantWarning, match=r"'1\.weight_ih', '1\.weight_hh' stay float"):
            job(module)
