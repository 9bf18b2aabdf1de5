"""Judges quantized language models without Calibrant: GGUF by llama-perplexity, compressed-tensors in transformers.

Both score the second half of each window, and give the mean KL divergence from float and the perplexity.
"""

import re
import subprocess
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.language_texts import WINDOW, WINDOWS
from benchmarks.measuring import THREADS

LLAMA_SETTINGS = ("-c", WINDOW, "-b", WINDOW, "-t", THREADS)


def llama(program, *arguments):
    """What a program of llama.cpp prints."""
    run = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if run.returncode:
        raise RuntimeError(f"{program} failed: {run.stderr[-600:]}")
    return run.stdout + run.stderr


def write_float_logits(float_file, folder, text):
    """What `score_gguf` compares with."""
    source = ("-f", folder / f"{text}.txt", "--chunks", WINDOWS[text])
    llama(
        "llama-perplexity", "-m", float_file, *source, *LLAMA_SETTINGS, "--kl-divergence-base", folder / f"{text}.kld"
    )


def score_gguf(file, folder, text):
    comparing = ("--kl-divergence-base", folder / f"{text}.kld", "--kl-divergence")
    printed = llama("llama-perplexity", "-m", file, *LLAMA_SETTINGS, "--no-repack", *comparing)
    divergence = re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1]
    perplexity = re.search(r"Mean PPL\(Q\)\s+:\s+([\d.]+)", printed)[1]
    return float(divergence), float(perplexity)


def loaded(folder):
    """The model as transformers loads it, which must find a value for every parameter."""
    module, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    with torch.no_grad(), suppress(RuntimeError):  # the first call unpacks the weights, and FP4 into bfloat16
        module(torch.zeros(1, 1, dtype=torch.long))
    for parameter in module.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    return module


@torch.no_grad()
def nearest(checkpoint, group_size):
    """The model with its decoder layers' matrices, but for routers, in symmetric int4 with min-max scales."""
    module = loaded(checkpoint)
    for name, weight in module.named_parameters():
        if ".layers." in name and weight.ndim > 1 and "router" not in name:
            groups = weight.view(-1, group_size)
            scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / 7.5
            groups.div_(scale).round_().clamp_(-8, 7).mul_(scale)
    return module


def score_module(module, checkpoint, folder, text):
    windows = torch.from_numpy(np.load(folder / f"{text}.npy"))
    expected = _float_log_probabilities(checkpoint, folder, text)
    actual = _log_probabilities(module, windows)
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    following = windows[:, WINDOW // 2 + 1 :, None]
    return float(divergence), float(actual.gather(-1, following).mean().neg().exp())


@cache
def _float_log_probabilities(checkpoint, folder, text):
    return _log_probabilities(loaded(checkpoint), torch.from_numpy(np.load(folder / f"{text}.npy")))


@torch.no_grad()
def _log_probabilities(module, windows):
    logits = [module(window[None], logits_to_keep=WINDOW // 2, use_cache=False).logits[0, :-1] for window in windows]
    return torch.stack(logits).log_softmax(-1)
