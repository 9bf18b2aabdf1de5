"""llm-compressor's recipes. It runs as a script in their own environment: RECIPE WEIGHTS CHECKPOINT TOKENS OUTPUT."""

import sys

import numpy as np

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "fp8": "FP8_DYNAMIC"}


def scheme_of(weights):
    """With float activations."""
    from compressed_tensors.quantization import preset_name_to_scheme

    described = INT4 if weights == "int4" else preset_name_to_scheme(PRESETS[weights], ["Linear"]).weights
    return {"config_groups": {"linear": {"targets": ["Linear"], "weights": described}}, "ignore": ["lm_head"]}


def plain(scheme):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    return [QuantizationModifier(**scheme)]


def gptq(scheme):
    from llmcompressor.modifiers.quantization import GPTQModifier

    return [GPTQModifier(**scheme)]


def awq(scheme):
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    # Pinning only speeds copies to a GPU, and raises where there is none.
    IntermediatesCache.pin_memory = lambda *arguments: None
    return [AWQModifier(), QuantizationModifier(**scheme)]


def autoround(scheme, **settings):
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    return [AutoRoundModifier(**scheme, enable_torch_compile=False, **settings)]


def short_autoround(scheme):
    """Its default of 200 steps on 8 windows each is 32 times this work."""
    return autoround(scheme, iters=50, batch_size=1)


RECIPES = {"plain": plain, "gptq": gptq, "awq": awq, "autoround": autoround, "short-autoround": short_autoround}


def main(recipe, weights, checkpoint, tokens, output):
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
        recipe=RECIPES[recipe](scheme_of(weights)),
        num_calibration_samples=len(windows),
        max_seq_length=windows.shape[1],
    )
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
