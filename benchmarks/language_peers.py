"""llm-compressor's W4A16 recipes. It runs as a script in their own environment: RECIPE CHECKPOINT TOKENS OUTPUT."""

import sys

import numpy as np

SCHEME = {
    "config_groups": {
        "linear": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64},
        }
    },
    "ignore": ["lm_head"],
}


def gptq():
    from llmcompressor.modifiers.quantization import GPTQModifier

    return [GPTQModifier(**SCHEME)]


def awq():
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    # Pinning only speeds copies to a GPU, and raises where there is none.
    IntermediatesCache.pin_memory = lambda *arguments: None
    return [AWQModifier(), QuantizationModifier(**SCHEME)]


def autoround(**settings):
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    return [AutoRoundModifier(**SCHEME, enable_torch_compile=False, **settings)]


def short_autoround():
    """Its default of 200 steps on 8 windows each is 32 times this work."""
    return autoround(iters=50, batch_size=1)


RECIPES = {"gptq": gptq, "awq": awq, "autoround": autoround, "short-autoround": short_autoround}


def main(recipe, checkpoint, tokens, output):
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM

    windows = np.load(tokens)
    dataset = Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": np.ones_like(windows).tolist()})
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    oneshot(
        model=model,
        dataset=dataset,
        recipe=RECIPES[recipe](),
        num_calibration_samples=len(windows),
        max_seq_length=windows.shape[1],
    )
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
