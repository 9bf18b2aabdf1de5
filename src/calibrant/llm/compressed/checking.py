"""Holds a compressed-tensors folder's configs against its checkpoint's, and against its own tensors.

Verification runs the folder's weights with the checkpoint's config and tokenizer, while a server takes both from the
folder. So the figures hold for the server only where the two agree.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import transformers

from calibrant.hub import ModelFolder
from calibrant.llm.compressed.stacked import GUARD

# They say how the model was saved or is loaded, and not what it computes.
_WITHOUT_EFFECT = (
    *("_name_or_path", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers.js_config"),
    *("pad_token_id", "quantization_config", "use_cache", GUARD),
)


def config_differences(folder: ModelFolder, source: ModelFolder, config: Any) -> Iterator[str]:
    """A clause on each thing that a server would compute otherwise. `config` is the checkpoint's, from transformers."""
    try:
        given = transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=False).to_dict()
    except Exception as error:  # transformers raises many kinds, by what is wrong in the file
        yield f"transformers cannot read its config ({type(error).__name__})"
        return
    yield from _differences(given, config.to_dict())
    tokenizers = [each.read_config("tokenizer.json").get("model", {}) for each in (folder, source)]
    if all(tokenizers) and tokenizers[0].get("vocab") != tokenizers[1].get("vocab"):
        yield "its tokens are not the checkpoint's"


def _differences(given: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted((given.keys() | wanted.keys()).difference(_WITHOUT_EFFECT), key=str):
        if isinstance(given.get(key), dict) and isinstance(wanted.get(key), dict):
            yield from _differences(given[key], wanted[key], f"{prefix}{key}.")
        elif given.get(key) != wanted.get(key):
            yield f"its config's {prefix}{key} is {given.get(key)!r:.60}, and the checkpoint's {wanted.get(key)!r:.60}"


def declared_group(quantization: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any] | None:
    """The entry of `config_groups` that holds for the linear layer with these names, if any."""

    def matches(targets: Sequence[str]) -> bool:
        patterns = [target.removeprefix("re:") if target.startswith("re:") else None for target in targets]
        is_matched = any(re.match(pattern, name) for pattern in filter(None, patterns) for name in names)
        return is_matched or not set(names).isdisjoint(targets)

    if matches(quantization.get("ignore") or ()):
        return None
    groups = list((quantization.get("config_groups") or {}).values())
    by_name = [group for group in groups if matches(group.get("targets") or ())]
    by_class = [group for group in groups if "Linear" in (group.get("targets") or ())]
    return next(iter((*by_name, *by_class)), None)
