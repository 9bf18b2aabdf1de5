"""What each exported graph computes, as a module that takes and returns tensors under optimum's names.

The exporter names a tensor by its place in the arguments, so `present[0]["key"]` becomes `present.0.key`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from calibrant.backends.torch.pretrained.samples import Inputs, random_tokens
from calibrant.hub import GraphRole

Cache = list[dict[str, Any]]
"""For each layer, its "key" and "value"; in an encoder-decoder model, those under "decoder" and "encoder"."""

_BODY_OUTPUTS = ("last_hidden_state", "pooler_output")
_INNER_OUTPUTS = (*_BODY_OUTPUTS, "encoder_last_hidden_state", "extract_features")
_DECODER_LENGTHS = (5, 1, 9)  # of the tokens before a step, for each sample


class Call(torch.nn.Module):
    """A function of a model and its inputs, as the module that the exporter wants."""

    def __init__(self, function: Callable[..., dict[str, Any]], model: torch.nn.Module) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self._function = function

    def forward(self, **inputs: Any) -> dict[str, Any]:
        return self._function(self.model, **inputs)


@dataclass(frozen=True, eq=False)
class GraphToExport:
    module: Call
    samples: Sequence[Inputs]  # the first is traced, and the others check the export


def graphs_of(model: Any, samples: Sequence[Inputs]) -> dict[GraphRole, GraphToExport]:
    """The graphs that make up a model, given samples of what it reads."""
    if model.can_generate() and model.config.is_encoder_decoder:
        return _encoder_and_decoders(model, samples)
    if model.can_generate() and _keeps_keys_and_values(model, samples[0]):
        return {GraphRole.MODEL: _language_model(model, samples)}
    return {GraphRole.MODEL: GraphToExport(Call(_single_call, model), samples)}


def _single_call(model: Any, **inputs: torch.Tensor) -> dict[str, Any]:
    """What the head gives. A model without one gives its states, and for an image also their pooled form."""
    outputs = model(**inputs, return_dict=True)
    tensors = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
    if of_head := {name: tensor for name, tensor in tensors.items() if name not in _INNER_OUTPUTS}:
        return of_head
    kept = _BODY_OUTPUTS if "pixel_values" in inputs else _BODY_OUTPUTS[:1]
    return {name: tensors[name] for name in kept if name in tensors}


def _keeps_keys_and_values(model: Any, sample: Inputs) -> bool:
    """Whether its state between steps is only that. A recurrent model's is not, and it is exported without any."""
    if "input_ids" not in sample:
        return False
    cache = model(input_ids=sample["input_ids"], use_cache=True, return_dict=True).get("past_key_values")
    if type(cache) is not DynamicCache:
        return False
    return all(isinstance(layer, DynamicLayer) and layer.is_initialized for layer in cache.layers)


def _language_model(model: Any, samples: Sequence[Inputs]) -> GraphToExport:
    """One graph for the prompt and for each later step. It is traced on a filled cache, and checked on both."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    traced, short, long = samples
    steps = []
    for sample, new_tokens in ((traced, 3), (short, short["input_ids"].shape[1]), (long, 1)):
        ids = sample["input_ids"]
        past = ids.shape[1] - new_tokens
        mask = sample["attention_mask"].flip(1)  # a generating model is padded on the left
        step = {"input_ids": ids[:, past:].clone(), "attention_mask": mask}
        if takes_positions:
            step["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, past:].clone()
        whole = model(input_ids=ids, attention_mask=mask, past_key_values=DynamicCache(), use_cache=True)
        cache = _flat(whole.past_key_values)
        step["past_key_values"] = [{name: part[:, :, :past].clone() for name, part in layer.items()} for layer in cache]
        steps.append(step)
    return GraphToExport(Call(_language_step, model), steps)


def _language_step(model: Any, past_key_values: Cache, **inputs: torch.Tensor) -> dict[str, Any]:
    outputs = model(**inputs, past_key_values=_filled(past_key_values), use_cache=True, return_dict=True)
    return {"logits": outputs.logits, "present": _flat(outputs.past_key_values)}


def _encoder_and_decoders(model: Any, samples: Sequence[Inputs]) -> dict[GraphRole, GraphToExport]:
    encoder = Call(_encode, model.get_encoder())
    first_step = Call(_decoder_step, model)
    first_samples = []
    later_samples = []
    for sample, length in zip(samples, _DECODER_LENGTHS, strict=True):
        states = encoder(**sample)["last_hidden_state"]
        first = {"input_ids": random_tokens(model.config, len(states), length), "encoder_hidden_states": states}
        if "attention_mask" in sample:
            first["encoder_attention_mask"] = sample["attention_mask"]
        cache = torch.utils._pytree.tree_map(torch.Tensor.contiguous, first_step(**first)["present"])
        first_samples.append(first)
        later_samples.append(
            first | {"input_ids": random_tokens(model.config, len(states), 1), "past_key_values": cache}
        )
    return {
        GraphRole.ENCODER: GraphToExport(encoder, samples),
        GraphRole.DECODER: GraphToExport(first_step, first_samples),
        GraphRole.DECODER_WITH_PAST: GraphToExport(Call(_decoder_step, model), later_samples),
    }


def _encode(encoder: Any, **inputs: torch.Tensor) -> dict[str, Any]:
    return {"last_hidden_state": encoder(**inputs, return_dict=True).last_hidden_state}


def _decoder_step(
    model: Any,
    input_ids: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_attention_mask: torch.Tensor | None = None,
    past_key_values: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """The first step also returns the encoder's keys and values, which the later ones only read."""
    own = _filled([layer["decoder"] for layer in past_key_values])
    cross = _filled([layer["encoder"] for layer in past_key_values])
    mask = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
    outputs = model(
        **mask,
        decoder_input_ids=input_ids,
        encoder_outputs=BaseModelOutput(encoder_hidden_states),
        past_key_values=EncoderDecoderCache(own, cross),
        use_cache=True,
        return_dict=True,
    )
    present: Cache = [{"decoder": layer} for layer in _flat(own)]
    if not past_key_values:
        for layer, of_encoder in zip(present, _flat(cross), strict=True):
            layer["encoder"] = of_encoder
    return {"logits": outputs.logits, "present": present}


def _filled(layers: Cache) -> DynamicCache:
    """A cache without a config keeps every token, also in layers of local attention, whose mask then hides them."""
    return DynamicCache([(layer["key"], layer["value"]) for layer in layers] or None)


def _flat(cache: DynamicCache) -> Cache:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
