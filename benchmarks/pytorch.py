"""int8 linear layers in PyTorch beside float and torchao, and what tracing and calibrated blocks cost."""

import copy
from functools import partial

import numpy as np

from benchmarks import datasets, scores
from benchmarks.measuring import THREADS, median_seconds, print_table, sqnr
from benchmarks.models import MODELS


def run(sentences=None):
    """Without VNNI torchao is very slow, so give a number of sentences there."""
    traced_layers()
    calibrated_blocks()
    distilbert(sentences)


def traced_layers():
    """A feed-forward block of DistilBERT's sizes. Each row divides by the float block run in the same way."""
    import torch

    from calibrant.torch import observe, quantize_linear

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU(), torch.nn.Linear(3072, 768)).eval()
    tokens = torch.randn(128, 768)
    quantized = quantize_linear(module, observe(module, [tokens]))
    ways = {
        "eager": lambda model: model,
        "torch.compile": torch.compile,
        "torch.export": lambda model: torch.export.export(model, (tokens,)).module(),
    }
    rows = []
    with torch.no_grad():
        for name, convert in ways.items():
            float_time, int8_time = median_seconds([partial(convert(model), tokens) for model in (module, quantized)])
            rows.append([name, f"{float_time / int8_time:.2f}x"])
    print_table("Int8Linear, 768 by 3072 by 768, 128 tokens", ["run by", "speed against float"], rows)


def calibrated_blocks():
    import torch

    from calibrant import Scheme
    from calibrant.torch import Quantizer

    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 1024)
    scheme = Scheme("int4", granularity="block", block_size=64)
    methods = ["minmax", "mse", "percentile"]
    times = median_seconds([partial(Quantizer(method, scheme).quantize_weights, layer) for method in methods], 5, 1)
    blocks = layer.weight.numel() // scheme.block_size
    rows = [
        [method, f"{1e6 * time / blocks:.1f}", f"{time / times[0]:.1f}x"]
        for method, time in zip(methods, times, strict=True)
    ]
    print_table("Quantizer, int4 in blocks of 64", ["calibrator", "microseconds a block", "time against minmax"], rows)


def distilbert(sentences):
    import torch
    import transformers
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    from calibrant.torch import observe, quantize_linear

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS["distilbert"][0]).eval()
    theirs = copy.deepcopy(module)
    quantize_(theirs, Int8DynamicActivationInt8WeightConfig())
    ours = quantize_linear(module, observe(module, datasets.calibration_folder("distilbert")))
    modules = {"float": module, "Calibrant": ours, "torchao int8": theirs}

    def logits(model, feed):
        return model(**{name: torch.from_numpy(array) for name, array in feed.items()}).logits.numpy()

    batches, labels = datasets.evaluation("distilbert")
    batches = batches[: sentences and int(sentences) // datasets.BATCH]
    labels = labels[: len(batches) * datasets.BATCH]
    results = [np.concatenate([logits(model, feed) for feed in batches]) for model in modules.values()]
    times = median_seconds(
        [partial(logits, model, datasets.latency_feed("distilbert")) for model in modules.values()], 15
    )
    rows = [
        [
            name,
            f"{scores.score('distilbert', [got], labels):.1f}",
            "" if name == "float" else f"{sqnr(results[0], got):.1f}",
            f"{times[0] / time:.2f}x",
        ]
        for name, got, time in zip(modules, results, times, strict=True)
    ]
    print_table("DistilBERT in eager PyTorch", ["tool", "score", "SQNR, dB", "speed"], rows)
