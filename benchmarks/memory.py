"""The peak memory of quantizing a generated checkpoint that is far larger than it. Needs twice its size in free disk.

The model is narrow and deep, and the text is short, since the time grows with the width and with the tokens.
"""

import json
import math
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.measuring import print_table, process_cost

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
WIDTH = 1024
INNER_WIDTH = 2048
BLOCKS_IN_A_SHARD = 32
TOKENS = 128
BLOCK_SHAPES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER_WIDTH, WIDTH),
    "mlp.up_proj": (INNER_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, INNER_WIDTH),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
BLOCK_BYTES = 2 * sum(map(math.prod, BLOCK_SHAPES.values()))


def run(*gigabytes):
    """Arguments: the sizes of the checkpoints in GB; by default a quarter, and 8."""
    rows = [measure(float(size)) for size in gigabytes or (0.25, 8)]
    header = ["checkpoint, GB", "blocks", "written, GB", "peak memory, GB", "minutes"]
    print_table(f"A generated Llama in bfloat16 to Q4_0 on {TOKENS} tokens, with verification", header, rows)


def measure(gigabytes):
    blocks = math.ceil(gigabytes * 1e9 / BLOCK_BYTES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = folder / "checkpoint"
        write_checkpoint(checkpoint, blocks)
        for seed, text in enumerate(("calibration", "held_out")):
            np.save(folder / f"{text}.npy", np.random.default_rng(seed).integers(0, VOCABULARY, (1, TOKENS)))
        output = folder / "model.gguf"
        data = ("--data", folder / "calibration.npy", "--eval-data", folder / "held_out.npy")
        command = ("-m", "calibrant", "quantize", checkpoint, *data, "--weights", "q4_0", "-o", output)
        seconds, peak = process_cost(*command, timeout=None)
        size = sum(shard.stat().st_size for shard in checkpoint.glob("*.safetensors"))
        return [f"{size / 1e9:.1f}", blocks, f"{output.stat().st_size / 1e9:.1f}", f"{peak:.2f}", f"{seconds / 60:.0f}"]


def write_checkpoint(folder, blocks):
    """Every block has the same random weights, which saves time here and none in the run."""
    folder.mkdir()
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, file), folder / file)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER_WIDTH,
        "num_hidden_layers": blocks,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(0)

    def weights(shape):
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)
        return values.astype(ml_dtypes.bfloat16)

    block = {name: weights(shape) for name, shape in BLOCK_SHAPES.items()}
    shards = [{"model.embed_tokens.weight": weights((VOCABULARY, WIDTH)), "model.norm.weight": weights((WIDTH,))}]
    for first in range(0, blocks, BLOCKS_IN_A_SHARD):
        indices = range(first, min(first + BLOCKS_IN_A_SHARD, blocks))
        shards.append({f"model.layers.{index}.{name}.weight": block[name] for index in indices for name in block})
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
