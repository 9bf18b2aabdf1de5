"""Small random models of the families that go through a template, and llama.cpp's converter to make those."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.llm.checkpoints import GEMMA4, edit_json, save_checkpoint

needs_converter = pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="needs LLAMA_CPP to name a checkout")
needs_programs = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN3_5 = DELTA_NET | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
}
SHARED = {"shared_expert_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1, "scoring_func": "sigmoid", "num_nextn_predict_layers": 0, "num_mtp_layers": 0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
SENTENCEPIECE = "sentencepiece"

# By `model_type`: the tokenizer that the converter expects, and the settings.
FAMILIES = {
    "qwen3_5_text": ("gpt2", QWEN3_5),
    "qwen3_5_moe_text": ("gpt2", QWEN3_5 | EXPERTS | SHARED),
    "qwen3_next": ("gpt2", DELTA_NET | EXPERTS | SHARED),
    "qwen3_moe": ("gpt2", EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen2_moe": ("gpt2", EXPERTS | SHARED),
    "gemma": (SENTENCEPIECE, {"head_dim": 16}),
    "gemma2": (SENTENCEPIECE, GEMMA),
    "gemma3_text": (SENTENCEPIECE, GEMMA | {"num_hidden_layers": 6}),
    "gemma4_text": (
        SENTENCEPIECE,
        GEMMA4 | {"global_head_dim": 32, "vocab_size": 420, "vocab_size_per_layer_input": 420},
    ),
    "gpt_oss": ("gpt2", LOCAL_EXPERTS | {"head_dim": 64, "sliding_window": 8, "max_position_embeddings": 131072}),
    "phi3": (SENTENCEPIECE, {"original_max_position_embeddings": 512}),
    "phi": ("gpt2", {"num_key_value_heads": 4, "intermediate_size": 256}),
    "mixtral": (SENTENCEPIECE, LOCAL_EXPERTS),
    "granite": ("gpt2", {"attention_multiplier": 0.2, "residual_multiplier": 0.5}),
    "granitemoe": ("gpt2", LOCAL_EXPERTS | {"attention_multiplier": 0.2}),
    "granitemoehybrid": (
        "gpt2",
        LOCAL_EXPERTS
        | MAMBA2
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64, "attention_multiplier": 0.2},
    ),
    "gpt2": ("gpt2", {"n_ctx": 512}),
    "bloom": ("gpt2", {"num_key_value_heads": 4}),
    "falcon": ("gpt2", {"num_kv_heads": 1, "ffn_hidden_size": 256}),
    "starcoder2": ("gpt2", {}),
    "stablelm": ("gpt2", {}),
    "cohere": ("gpt2", {}),
    "olmo2": ("gpt2", {}),
    "olmoe": ("gpt2", {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    "smollm3": ("gpt2", {"num_hidden_layers": 4}),
    "lfm2": ("gpt2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "glm4": ("gpt2", {"head_dim": 16}),
    "glm4_moe": ("gpt2", ROUTED | {"head_dim": 16}),
    "deepseek_v3": (
        "gpt2",
        ROUTED
        | {
            "num_key_value_heads": 4,
            "kv_lora_rank": 32,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 32,
            "v_head_dim": 16,
        },
    ),
    "mamba": ("gpt2", {"intermediate_size": 128}),
}

# The converter reads these as the published configs have them, and transformers saves them in another way.
AS_PUBLISHED = {"granitemoehybrid": {"layer_types": ["mamba", "attention"]}}
GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
SPECIAL_TOKENS = {"phi3": ["<|endoftext|>"], "glm4": GLM_TOKENS, "glm4_moe": GLM_TOKENS}


def save_family(folder, model_type, **changes):
    tokenizer, settings = FAMILIES[model_type]
    save_checkpoint(folder, model_type, tokenizer, torch.bfloat16, **SIZES | settings | changes)
    edit_json(folder / "config.json", lambda config: config.update(AS_PUBLISHED.get(model_type, {})))
    if model_type in SPECIAL_TOKENS:
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        saved.add_tokens(SPECIAL_TOKENS[model_type], special_tokens=True)
        saved.save_pretrained(folder)
    return folder


@contextmanager
def converting():
    """Yields a function that writes a folder's template beside it."""
    script = Path(__file__).with_name("converter.py")
    environment = os.environ | {"PYTHONPATH": os.environ["LLAMA_CPP"]}
    with subprocess.Popen(
        [sys.executable, "-P", script], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def convert(folder, *options):
            if (
                "qwen3_" in (folder / "config.json").read_text()
                and "linear_attention" in (folder / "config.json").read_text()
            ):
                options = (*options, "--no-mtp")  # transformers saves no layers for drafting tokens
            template, log = folder.with_suffix(".float.gguf"), folder.with_suffix(".log")
            print(
                json.dumps(list(map(str, [log, folder, "--outfile", template, *options]))),
                file=server.stdin,
                flush=True,
            )
            assert server.stdout.readline() == "0\n", log.read_text()[-1500:]
            return template

        yield convert


def in_llama_cpp(file, text):
    """The tokens of a text, and the logits after the last."""
    output = file.with_suffix(".logits")
    options = ["--no-escape", "--no-warmup", "--threads", "1", "--device", "none", "--fit", "off", "-c", "512"]
    command = ["llama-debug", "-m", file, "-p", text, "--save-logits", "--logits-output-dir", output, *options]
    done = subprocess.run(command, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    tokens = np.fromfile(output / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return tokens.tolist(), np.fromfile(output / f"llamacpp-{file.stem}.bin", np.float32)
