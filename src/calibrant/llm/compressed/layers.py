"""Which of a checkpoint's matrices both vLLM and transformers can load quantized, found from the model's classes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.stacks import LoadingRules, skeleton
from calibrant.llm.compressed.in_vllm import vllm_name, why_float_in_vllm
from calibrant.llm.container import FloatCheckpoint, MatrixRole
from calibrant.llm.tensors import are_tied

EXPERTS = r".*\.experts\.\d+\."  # matches the name of any one expert's layer

_ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})
_STATE_PROJECTIONS = frozenset({"x_proj", "dt_proj"})
_SMALLEST_GROUP = 32
_OUTPUTS_PER_WORD = 8  # vLLM's kernels pack the outputs too, in words of 32 bits


@dataclass(frozen=True)
class StoredLayer:
    """A matrix that can be quantized.

    Args:
        names: Its layer's names in the checkpoint, in transformers' model and in vLLM's.
        role: Whether it is an expert's.
        fused: The same for all that must share a scheme.
    """

    names: frozenset[str]
    role: MatrixRole
    fused: str


@dataclass(frozen=True)
class Survey:
    """What a checkpoint's matrices are.

    Args:
        layers: Those that can be quantized, by their names in the checkpoint.
        left_in_float: The others, with the reason.
        float_for_vllm: Those of the others that only vLLM keeps from being quantized. Another folder may have them so.
        float_modules: The linear layers that `layers` leaves out, as the config's `ignore` names them.
        tied: Whether the embedding is also the head.
        repeated: Stored tensors that only repeat the embedding.
        needs_stacking_rules: transformers has no rule of its own by which to load its packed experts.
    """

    layers: Mapping[str, StoredLayer]
    left_in_float: Mapping[str, str]
    float_for_vllm: Mapping[str, StoredLayer]
    float_modules: tuple[str, ...]
    tied: bool
    repeated: frozenset[str]
    needs_stacking_rules: bool


def survey(source: FloatCheckpoint, is_packed: bool) -> Survey:
    """Sort a checkpoint's matrices, without loading the model's weights. `is_packed` is false for W8A8."""
    model = skeleton(source.config)
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_not_replaced(modules.values())
    decoder = set(model.get_decoder().modules())
    rules = LoadingRules(model)
    destinations = {name: rules.destination(name) for name in source.shapes}
    loaded_as = {name: parameter for name, (parameter, _) in destinations.items()}
    converted = {name for name, (_, pattern) in destinations.items() if pattern}  # joined or split on the way
    tied, repeated = _tying(source, model, loaded_as)

    def with_vllms(*names: str) -> frozenset[str]:
        return frozenset({*names, *(vllm_name(name, source.config) for name in names)})

    layers = {}
    reasons = {}
    float_for_vllm = {}
    for name, shape in source.shapes.items():
        if len(shape) < 2 or name in repeated:
            continue
        stored = name.removesuffix(".weight")
        module = loaded_as[name].rpartition(".")[0]
        if not name.endswith(".weight"):
            reasons[name] = "it is not the weight of one layer"
        elif name in converted:
            layers[name] = _expert(name, shape)
        elif reason := _module_problem(model, decoder, module, modules.get(module)) or _shape_problem(shape):
            reasons[name] = reason
        else:
            layer = StoredLayer(with_vllms(stored, module), MatrixRole.LINEAR, vllm_name(stored, source.config))
            if reason := why_float_in_vllm(stored, modules[module.rpartition(".")[0]], source.config, is_packed):
                reasons[name] = reason
                float_for_vllm[name] = layer
            else:
                layers[name] = layer

    broken = {vllm_name(name.removesuffix(".weight"), source.config) for name in reasons}
    for name in [name for name, layer in layers.items() if layer.fused in broken]:
        reasons[name] = "it shares a scheme with a layer that stays float"
        del layers[name]

    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
    # vLLM has linear layers where transformers has routers and convolutions, so every float weight is named.
    stored_in_float = [name.removesuffix(".weight") for name in reasons if name.endswith(".weight")]
    quantizable = {name for layer in layers.values() for name in layer.names}
    float_modules = set(with_vllms(*(linear - quantizable), *stored_in_float))
    if any(".experts." in loaded_as[name] and len(source.shapes[name]) == 3 for name in reasons):
        float_modules.add(f"re:{EXPERTS}")  # vLLM asks about each expert by name, also where they are stored stacked
    needs_stacking_rules = any(map(rules.needs_added, converted))
    return Survey(layers, reasons, float_for_vllm, tuple(sorted(float_modules)), tied, repeated, needs_stacking_rules)


def _check_not_replaced(modules: Iterable[torch.nn.Module]) -> None:
    """transformers gives a quantized Llama 4 other experts, and leaves them random if the float one's are stored."""
    for kind in {type(module).__name__ for module in modules}:
        if "compressed-tensors" in MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind, {}).get("quantization_methods", ()):
            raise _unsupported(f"transformers expects its {kind} to be stored as other tensors once it is quantized")


def _unsupported(cause: str) -> CalibrantError:
    return CalibrantError(f"This model cannot be written as compressed-tensors: {cause}. Choose another target.")


def _tying(source: FloatCheckpoint, model: Any, loaded_as: Mapping[str, str]) -> tuple[bool, frozenset[str]]:
    """Whether the head is the embedding, and the stored head if it is only a copy."""
    stored_as = {parameter: name for name, parameter in loaded_as.items()}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding = stored_as.get(names.get(model.get_input_embeddings(), ""), "")
    head = stored_as.get(names.get(model.get_output_embeddings(), ""), "")
    tied = are_tied(source, embedding, head)
    return tied, frozenset({head} if tied and head and embedding else ())


def _expert(name: str, shape: tuple[int, ...]) -> StoredLayer:
    """In a quantized model, transformers takes any weight that it joins or splits for a packed expert's."""
    problem = _shape_problem(shape) if re.match(EXPERTS, name) else "transformers rearranges it on loading"
    if problem:
        raise _unsupported(f"{name!r} can neither stay float nor be quantized, since {problem}")
    # It unpacks them all by one scheme.
    return StoredLayer(frozenset({name.removesuffix(".weight")}), MatrixRole.EXPERT, fused="experts")


def _module_problem(model: Any, decoder: set[torch.nn.Module], name: str, module: torch.nn.Module | None) -> str | None:
    """Why a module stays float, if it does."""
    if module is None:
        return "the language model does not load it"
    if isinstance(module, torch.nn.Embedding):
        return "it is an embedding"
    if module is model.get_output_embeddings():
        return "it is the head"
    if isinstance(module, Conv1D):
        return "the format has no Conv1D layers"
    path = name.split(".")
    if _ROUTERS.intersection(path):
        return "it routes tokens to experts"
    if not isinstance(module, torch.nn.Linear):
        return "it is not a linear layer"
    if f"{name}.weight" in {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}:
        return "layers share it, and transformers cannot tie a quantized weight"
    if path[-1] in _STATE_PROJECTIONS:
        return "a state-space kernel reads it as floats"
    if not any(part.isdigit() for part in path) or module not in decoder:
        return "it is outside the language model's blocks"
    return None


def _shape_problem(shape: tuple[int, ...]) -> str | None:
    if len(shape) != 2:
        return "it is not a linear layer"
    outputs, inputs = shape
    if inputs % _SMALLEST_GROUP or outputs % _OUTPUTS_PER_WORD:
        return f"vLLM's kernels need inputs in multiples of {_SMALLEST_GROUP} and outputs of {_OUTPUTS_PER_WORD}"
    return None
