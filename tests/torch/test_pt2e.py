import numpy as np
import pytest
import torch

import calibrant
from calibrant.torch import CalibrationDataProvider, pt2e_observer
from tests.torch.modules import INPUTS, closeness


def test_torchaos_pt2e_flow_uses_our_calibrator(net):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
    from torchao.quantization.pt2e.quantizer import Quantizer as Annotator

    observer = pt2e_observer(calibrant.Percentile(99))
    spec = QuantizationSpec(torch.uint8, observer, 0, 255, torch.per_tensor_affine)

    class LinearInputs(Annotator):
        def annotate(self, model):
            for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
                node.meta["quantization_annotation"] = QuantizationAnnotation({node.args[0]: spec}, _annotated=True)
            return model

        def validate(self, model):
            pass

    prepared = prepare_pt2e(torch.export.export(net, (INPUTS[:64],)).module(), LinearInputs())
    for batch in CalibrationDataProvider([{"observation": {"x": x}} for x in INPUTS.split(64)], ["x"]):
        prepared(*batch)
    converted = convert_pt2e(prepared)
    first = next(node for node in converted.graph.nodes if "quantize_per_tensor" in str(node.target))
    assert first.args[1] == pytest.approx(np.ptp(np.percentile(INPUTS, [1, 99])) / 255, rel=2**-8)
    assert closeness(net, converted, INPUTS[:64]) > 15
