"""Llamas with random weights, of any size. Nothing is downloaded."""

import json
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.language_texts import WINDOW, python_code

VOCABULARY = 49152
LAYERS_IN_A_SHARD = 32


class Shape(NamedTuple):
    width: int
    inner_width: int

    @property
    def tensors(self):
        """Those of one decoder layer."""
        return {
            **{f"self_attn.{name}_proj": (self.width, self.width) for name in "qkvo"},
            "mlp.gate_proj": (self.inner_width, self.width),
            "mlp.up_proj": (self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
            "input_layernorm": (self.width,),
            "post_attention_layernorm": (self.width,),
        }

    @property
    def layer_bytes(self):
        return 2 * sum(map(math.prod, self.tensors.values()))


def write_tokens(file, windows, seed):
    np.save(file, np.random.default_rng(seed).integers(0, VOCABULARY, (windows, WINDOW)))
    return file


def write_checkpoint(folder, shape, layers):
    """In bfloat16. Every decoder layer has the same weights, which saves time here and none in a run."""
    folder.mkdir()
    _write_tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.width // 64,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(0)

    def weights(*size):
        values = np.ones(size) if len(size) == 1 else 0.02 * random.standard_normal(size, np.float32)
        return values.astype(ml_dtypes.bfloat16)

    layer = {name: weights(*size) for name, size in shape.tensors.items()}
    shards = [
        {"model.embed_tokens.weight": weights(VOCABULARY, shape.width), "model.norm.weight": weights(shape.width)}
    ]
    for first in range(0, layers, LAYERS_IN_A_SHARD):
        indices = range(first, min(first + LAYERS_IN_A_SHARD, layers))
        shards.append({f"model.layers.{index}.{name}.weight": layer[name] for index in indices for name in layer})
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _write_tokenizer(folder):
    """Of GPT-2's kind, and with far fewer tokens than the model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<unk>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([python_code()], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
