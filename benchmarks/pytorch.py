"""int8 linear layers in eager PyTorch, beside float and torchao, on DistilBERT SST-2."""

import copy
from functools import partial

import numpy as np

from benchmarks import datasets
from benchmarks.measuring import THREADS, median_seconds, print_table, sqnr
from benchmarks.models import MODELS


def run(sentences=None):
    """Without VNNI torchao is very slow, so give a number of sentences there."""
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
            f"{datasets.score('distilbert', got, labels):.1f}",
            f"{sqnr(results[0], got):.1f}" * (name != "float"),
            f"{times[0] / time:.2f}x",
        ]
        for name, got, time in zip(modules, results, times, strict=True)
    ]
    print_table("DistilBERT in eager PyTorch", ["tool", "score", "SQNR, dB", "speed"], rows)
