"""Turns chats with images into a vision-language model's inputs, with the model's own processor and chat template."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from calibrant.data import Feed
from calibrant.data.chat_template import render_chat
from calibrant.data.pictures import IllustratedChat
from calibrant.data.tokenizer import Tokenizer
from calibrant.errors import CalibrantError


class ChatProcessor:
    def __init__(self, folder: Path) -> None:
        try:
            self._processor: Any = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # from a missing library to a config that it refuses
            raise CalibrantError(
                f"transformers cannot load the model's processor ({_cause(error)}). Mend that, or give only text."
            ) from error
        if not hasattr(self._processor, "image_processor"):
            raise CalibrantError("The model's folder has no processor for images. Save it there, or give only text.")
        self._config = Tokenizer(folder).config
        if isinstance(own := self._processor.chat_template, str):
            self._config = replace(self._config, templates={"default": own})

    def inputs(self, given: IllustratedChat) -> Feed:
        """Those of one window: its tokens, and the arrays of its images if it has any."""
        text = render_chat(given.chat, self._config, given.origin)
        images = given.images()
        has_start = text.startswith(self._config.special_tokens.get("bos_token") or "\0")
        try:
            found = self._processor(
                text=[text], images=[images] if images else None, add_special_tokens=not has_start, return_tensors="pt"
            )
        except ValueError as error:
            raise CalibrantError(f"The model's processor refuses {given.origin}: {_cause(error)}") from error
        wanted = [name for name in found if name != "attention_mask"] if images else ["input_ids"]
        return {name: np.asarray(found[name]) for name in wanted}


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
