"""What the files beside a tokenizer.json add to it: the names of its special tokens, and its chat templates."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.data.hub import companion_file
from calibrant.data.model_config import read_settings
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, read_text


@dataclass(frozen=True)
class TokenizerConfig:
    special_tokens: dict[str, str]  # by names such as "bos_token"
    templates: dict[str, str]  # "default", and perhaps others such as "tool_use"
    adds_bos: bool


def read_tokenizer_config(given: Any) -> TokenizerConfig:
    """`given` is as for `Data.tokenizer`. What it lacks stays empty."""
    if isinstance(given, str | os.PathLike):
        settings = _in_files(Path(given).parent if Path(given).is_file() else given)
    else:
        settings = {"chat_template": getattr(given, "chat_template", None), **getattr(given, "special_tokens_map", {})}
    special_tokens = {}
    for name, token in settings.items():
        text = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(text, str):
            special_tokens[name] = text
    templates = _by_name(settings.get("chat_template"))
    return TokenizerConfig(special_tokens, templates, adds_bos=settings.get("add_bos_token") is True)


def _in_files(source: PathLike) -> dict[str, Any]:
    """transformers has kept these settings in different files over time. The newer ones count first."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        if file := _optional_file(source, name):
            settings |= {key: value for key, value in read_settings(file).items() if value is not None}
    if file := _optional_file(source, "chat_template.jinja"):
        settings["chat_template"] = {"default": read_text(file)}
        if file := _optional_file(source, "additional_chat_templates/tool_use.jinja"):
            settings["chat_template"]["tool_use"] = read_text(file)
    return settings


def _optional_file(source: PathLike, name: str) -> Path | None:
    try:
        return companion_file(source, name)
    except CalibrantError:
        return None


def _by_name(templates: Any) -> dict[str, str]:
    """There is one template, a dict of them, or a list of entries with a name and a template."""
    if isinstance(templates, list):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates if isinstance(entry, dict)}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    return {name: template for name, template in templates.items() if isinstance(template, str)}
