"""Where a checkpoint's layout comes from: the user's template, the built-in families, or llama.cpp's converter."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.container import NeedsTemplate
from calibrant.llm.gguf.builtin import builtin_layout
from calibrant.llm.gguf.converter import Converter, command_for
from calibrant.llm.gguf.layout import GgufLayout
from calibrant.llm.gguf.template import template_layout


def layout_of(source: CheckpointFiles, template: Path | None, converted: Path | None) -> GgufLayout:
    """`converted` is where the converter may write a template, or has written one. Without it, none is made."""
    try:
        builtin = builtin_layout(source)
    except NeedsTemplate as lacking:
        if template:
            return template_layout(source, template)
        if converted is None:
            raise
        if not converted.exists():
            _converter(source, str(lacking)).write_template(source, converted)
        return template_layout(source, converted, is_own=True)
    # For a known family, the template's keys can be held against the config too.
    return replace(template_layout(source, template), differences=builtin.differences) if template else builtin


def _converter(source: CheckpointFiles, feature: str) -> Converter:
    if converter := Converter.find():
        return converter
    raise CalibrantError(
        f"{source.name} has {feature}, so its GGUF file needs llama.cpp's converter. Set LLAMA_CPP to a checkout of "
        f"llama.cpp, and Calibrant runs it. Or run `{command_for(source.folder, 'float.gguf')}` yourself, and add "
        "--template float.gguf."
    )
