import onnx_ir as ir
import pytest
import torch
import transformers
from transformers.exporters import DynamoConfig, DynamoExporter, ExportedModel, OnnxConfig, OnnxExporter

from calibrant import CalibrantError
from calibrant.interop.transformers import CalibrantQuantizer
from tests.hub.folders import SMALL
from tests.support import decibels, mlp, operators


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [{"pixel_values": torch.randn(4, 3, 16, 16, generator=generator)} for _ in range(count)]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=4, num_labels=10)
    return transformers.ViTForImageClassification(config).eval()


def test_the_exporter_saves_and_runs_what_calibrant_made(model, tmp_path):
    quantizer = CalibrantQuantizer(iter(images(8, seed=0)), eval_data=images(3, seed=1), activations="uint8")
    (unseen,) = images(1, seed=2)
    OnnxExporter().export(model, dict(unseen), OnnxConfig(quantizer=quantizer)).save_pretrained(tmp_path)

    loaded = ExportedModel.from_pretrained(tmp_path)
    assert 20 < decibels(model(**unseen).logits.detach().numpy(), loaded(**unseen).logits.numpy()) < 80
    (result,) = quantizer.results
    assert (result.comparison.samples, len(result.stats.batches)) == (12, 8)
    assert operators(result.model)["QuantizeLinear"]


def test_a_missed_budget_stops_the_export():

    batches = [{"x": torch.randn(16, 32)} for _ in range(8)]
    quantizer = CalibrantQuantizer(batches, max_size=100)
    with pytest.raises(CalibrantError, match="budget was not met"):
        quantizer.quantize(ir.from_proto(mlp()), batches[0], "onnx")
    assert quantizer.results[-1].budget_met is False


def test_mistakes_are_refused_before_any_export(model):
    with pytest.raises(CalibrantError, match="Did you mean 'weights'"):
        CalibrantQuantizer(weight="int4")
    with pytest.raises(ValueError, match="quantizes onnx exports"):
        DynamoExporter().export(model, images(1, 0)[0], DynamoConfig(quantizer=CalibrantQuantizer()))
