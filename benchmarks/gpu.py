"""A generated language model quantized on a GPU, beside the CPU in the same run. It takes a few minutes."""

import tempfile
import time
from pathlib import Path

import calibrant
from benchmarks.generated import Shape, write_checkpoint, write_tokens
from benchmarks.measuring import print_table, shown

LAYERS = 2
WINDOWS = 8
SETTINGS = {"GGUF, mixed": {"target": "gguf"}, "W4A16": {"target": "compressed-tensors"}}


def run(device="cuda", width=2048):
    """Arguments: the device, and the model's width."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        print("Skipped the suite gpu: PyTorch finds no CUDA GPU.")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = write_checkpoint(folder / "checkpoint", Shape(int(width), 4 * int(width)), LAYERS)
        text = {"data": write_tokens(folder / "a.npy", WINDOWS, 0), "eval_data": write_tokens(folder / "b.npy", 2, 1)}

        def row(label, place):
            if place == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            result = calibrant.quantize(checkpoint, device=place, **text, **SETTINGS[label])
            seconds = time.perf_counter() - start
            peak = torch.cuda.max_memory_allocated() / 1e9 if place == "cuda" else None
            return [label, place, shown(result.comparison.outputs[0].kl_divergence, 4), shown(seconds), shown(peak, 2)]

        rows = (row(label, place) for label in SETTINGS for place in ("cpu", device))
        header = ["format", "device", "KL divergence", "seconds", "the GPU's peak, GB"]
        print_table(f"A generated Llama, {width} wide, with {LAYERS} decoder layers", header, rows)
