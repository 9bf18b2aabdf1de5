"""The peak memory of quantizing a generated checkpoint that is far larger than it. Needs twice its size in free disk.

The model is narrow and deep, and the text is the least that Calibrant takes as it is, since the time grows with the
width and with the tokens.
"""

import math
import sys
import tempfile
from pathlib import Path

from benchmarks.generated import Shape, write_checkpoint, write_tokens
from benchmarks.language_texts import WINDOW
from benchmarks.measuring import THREADS, print_table, program_cost

SHAPE = Shape(1024, 2048)
WINDOWS = 4


def run(*gigabytes):
    """Arguments: the sizes of the checkpoints in GB; by default a quarter, and 8."""
    header = ["checkpoint, GB", "decoder layers", "written, GB", "peak memory, GB", "minutes", "CPU minutes"]
    title = f"A generated Llama in bfloat16 to Q4_0 on {WINDOWS * WINDOW} tokens, with verification"
    print_table(title, header, (measure(float(size)) for size in gigabytes or (0.25, 8)))


def measure(gigabytes):
    layers = math.ceil(gigabytes * 1e9 / SHAPE.layer_bytes)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = write_checkpoint(folder / "checkpoint", SHAPE, layers)
        data = write_tokens(folder / "calibration.npy", WINDOWS, seed=0)
        held_out = write_tokens(folder / "held_out.npy", 1, seed=1)
        output = folder / "model.gguf"
        settings = ("--data", data, "--eval-data", held_out, "--weights", "q4_0", "--workers", THREADS, "-o", output)
        # Random weights this deep may amplify any error, and the verdict is not what is measured here.
        cost = program_cost(sys.executable, "-m", "calibrant", "quantize", checkpoint, *settings, statuses=(0, 1))
        size = sum(shard.stat().st_size for shard in checkpoint.glob("*.safetensors"))
        times = (f"{seconds / 60:.0f}" for seconds in (cost.seconds, cost.cpu_seconds))
        return [f"{size / 1e9:.1f}", layers, f"{output.stat().st_size / 1e9:.1f}", f"{cost.peak_gb:.2f}", *times]
