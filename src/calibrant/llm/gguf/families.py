"""The architectures that llama.cpp computes as transformers does, and the tensors that it expects of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gguf

from calibrant.errors import CalibrantError, some_names
from calibrant.llm.container import FloatCheckpoint, MatrixRole, NeedsTemplate
from calibrant.llm.tensors import are_tied

_PREFIX = "model."  # which a checkpoint that was saved without its head lacks
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"

# Old checkpoints store the rotary frequencies. transformers ignores them, and works them out from the config.
_DERIVED = ".rotary_emb.inv_freq"


@dataclass(frozen=True)
class Family:
    """How a kind of model is named and computed in llama.cpp.

    Args:
        architecture: llama.cpp's name for it.
        model_class: How transformers' classes for it begin.
        interleaves_rope: llama.cpp rotates neighbouring channels, where transformers pairs the halves of a head.
        rope_types: The scalings of the rotary embedding that llama.cpp applies for it.
        biased: The layers that always have a bias.
        bias_switches: The config's flags that add biases which llama.cpp applies too.
        normalizes_heads: Queries and keys pass through a norm of their own.
        free_head_size: A head may have another size than the width over the number of heads.
    """

    architecture: str
    model_class: str
    interleaves_rope: bool = False
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    biased: tuple[str, ...] = ()
    bias_switches: tuple[str, ...] = ()
    normalizes_heads: bool = False
    free_head_size: bool = True


_LLAMA = Family(
    "llama",
    "Llama",
    interleaves_rope=True,
    rope_types=("default", "linear", "yarn", "llama3"),
    bias_switches=("attention_bias", "mlp_bias"),
)

# By the config's `model_type`. SmolLM and SmolLM2 are "llama".
FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, model_class="Mistral", bias_switches=()),
    "qwen2": Family("qwen2", "Qwen2", biased=("q_proj", "k_proj", "v_proj"), free_head_size=False),
    "qwen3": Family("qwen3", "Qwen3", normalizes_heads=True),
}

_SWITCHED_BIASES = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}


@dataclass(frozen=True)
class GgufTensor:
    """One tensor of the file.

    Args:
        name: The checkpoint's name for it.
        file_name: llama.cpp's.
        shape: As in the checkpoint.
        role: What a matrix does. None for a norm or a bias.
        interleaved_heads: The number of heads within which its rows are reordered, or 0.
    """

    name: str
    file_name: str
    shape: tuple[int, ...]
    role: MatrixRole | None = None
    interleaved_heads: int = 0


def family_of(config: Any) -> Family:
    """The family of a config, if llama.cpp computes its layers as transformers does."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        raise NeedsTemplate(f"the model type {config.model_type!r}")
    for name in config.architectures or ():
        if name.lower().removeprefix(family.model_class.lower()) not in ("forcausallm", "model"):
            raise NeedsTemplate(f"the class {name!r}")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(f"the activation {config.hidden_act!r}, where llama.cpp applies SiLU")
    if not family.free_head_size and head_size(config) * config.num_attention_heads != config.hidden_size:
        raise unsupported(f"a head_dim of {head_size(config)}, where llama.cpp divides the width among the heads")
    return family


def unsupported(feature: str) -> CalibrantError:
    """The error for a model that llama.cpp would not load, or would compute differently."""
    return CalibrantError(f"This model cannot be written as GGUF: it has {feature}. Use --target compressed-tensors.")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def entries_of(source: FloatCheckpoint, family: Family) -> list[GgufTensor]:
    """The file's tensors in order, once the checkpoint is seen to hold just those."""
    missing_prefix = _PREFIX if _EMBEDDING.removeprefix(_PREFIX) in source.shapes else ""
    tied = are_tied(source, _EMBEDDING.removeprefix(missing_prefix), _HEAD)
    expected = _expected(source.config, family, tied)
    entries = [replace(entry, name=entry.name.removeprefix(missing_prefix)) for entry in expected]
    known = {entry.name for entry in entries} | {_HEAD}
    if unknown := [name for name in source.shapes if name not in known and not name.endswith(_DERIVED)]:
        raise NeedsTemplate(f"tensors that llama.cpp's {family.architecture} does not use: {some_names(unknown, 3)}")
    if missing := [entry.name for entry in entries if entry.name not in source.shapes]:
        raise CalibrantError(f"{source.folder.name} lacks {some_names(missing, 3)}. Download or save it again.")
    for entry in entries:
        if tuple(source.shapes[entry.name]) != entry.shape:
            raise CalibrantError(
                f"{entry.name!r} has the shape {source.shapes[entry.name]}, where config.json implies {entry.shape}. "
                "Use the config that belongs to these weights."
            )
    return entries


def _expected(config: Any, family: Family, tied: bool) -> Iterator[GgufTensor]:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    name_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)

    def tensor(
        name: str, shape: tuple[int, ...], role: MatrixRole | None = None, interleaved_heads: int = 0
    ) -> GgufTensor:
        file_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        assert file_name
        return GgufTensor(name, file_name, shape, role, interleaved_heads)

    width = config.hidden_size
    inner = config.intermediate_size
    queries = config.num_attention_heads * head_size(config)
    keys = config.num_key_value_heads * head_size(config)
    biased = set(family.biased)
    for switch in family.bias_switches:
        if getattr(config, switch):
            biased.update(_SWITCHED_BIASES[switch])

    def linear(name: str, outputs: int, inputs: int, rotated_heads: int = 0) -> Iterator[GgufTensor]:
        heads = rotated_heads if family.interleaves_rope else 0
        yield tensor(f"{name}.weight", (outputs, inputs), MatrixRole.LINEAR, heads)
        if name.rpartition(".")[2] in biased:
            yield tensor(f"{name}.bias", (outputs,), interleaved_heads=heads)

    yield tensor(_EMBEDDING, (config.vocab_size, width), MatrixRole.EMBEDDING)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        yield tensor(f"{layer}.input_layernorm.weight", (width,))
        yield from linear(f"{layer}.self_attn.q_proj", queries, width, config.num_attention_heads)
        yield from linear(f"{layer}.self_attn.k_proj", keys, width, config.num_key_value_heads)
        yield from linear(f"{layer}.self_attn.v_proj", keys, width)
        yield from linear(f"{layer}.self_attn.o_proj", width, queries)
        if family.normalizes_heads:
            yield tensor(f"{layer}.self_attn.q_norm.weight", (head_size(config),))
            yield tensor(f"{layer}.self_attn.k_norm.weight", (head_size(config),))
        yield tensor(f"{layer}.post_attention_layernorm.weight", (width,))
        yield from linear(f"{layer}.mlp.gate_proj", inner, width)
        yield from linear(f"{layer}.mlp.up_proj", inner, width)
        yield from linear(f"{layer}.mlp.down_proj", width, inner)
    yield tensor("model.norm.weight", (width,))
    if not tied:
        yield tensor(_HEAD, (config.vocab_size, width), MatrixRole.HEAD)
