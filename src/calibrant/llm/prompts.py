"""Varied text from the float model itself, which continues the openings of many kinds of document and answers chats.

Rounding that is fitted to one kind of text loses on the others. This text stands for those that the user did not give.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, cycle, islice

import numpy as np

from calibrant.data.chat_template import render_chat
from calibrant.data.chats import Chat
from calibrant.data.tokenizer import Tokenizer, holds_tokenizer
from calibrant.llm.checkpoint.generation import continue_prompts
from calibrant.llm.checkpoint.model import CheckpointModel

# New tokens. Each takes a pass over the checkpoint, so more text means more passages, and never longer ones.
LONGEST_PASSAGE = 32

# Written by a language model for this purpose.
_OPENINGS = (
    "The committee announced on Tuesday that",
    "Chapter 3\n\nShe had not slept when",
    "import os\nimport sys\n\n\ndef ",
    "Abstract. We study the",
    "Der Zug nach Hamburg",
    "#include <stdio.h>\n\nint ",
    "Theorem 2. Let $f$ be",
    "Ingredients:\n- 2 cups",
    "class Queue:\n    def __init__(self",
    "The town was founded in",
    "今天的会议主要讨论了",
    "export async function ",
    "lol ok so yesterday i",
    '{"id": 1042, "name": "',
    "Section 4.1. The tenant shall",
    "    for index, item in enumerate(",
    "El gobierno anunció ayer",
    "The patient, aged 54, presented with",
    "SELECT c.name, COUNT(",
    "Q: If 3x + 7 = 22, what",
    "## Installation\n\n```sh\n",
    "La ville est connue pour",
    '<div class="',
    "In the third quarter, revenue",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that parses a date.",
    "What is 15% of 240? Show the steps.",
    "Write a short poem about rain.",
    "Draft an email to move a meeting.",
    "Plan two days in Rome.",
    "Translate into French: I am late.",
    "Compare TCP and UDP in a table.",
)


def can_generate(model: CheckpointModel) -> bool:
    return holds_tokenizer(model.files.folder.path)


def generated_windows(model: CheckpointModel, tokens: int, length: int) -> list[np.ndarray]:
    """About this many tokens, as windows of shape (1, up to `length`) that hold passages of mixed kinds."""
    tokenizer = Tokenizer(model.files.folder.path)
    prompts = [prompt[: length // 2] for prompt in _prompts(tokenizer)]
    longest = min(LONGEST_PASSAGE, length // 2)
    ending = tokenizer.bare_ids(tokenizer.config.special_tokens.get("eos_token", ""))
    typical_prompt = sum(map(len, prompts)) / len(prompts)
    count = max(len(prompts), math.ceil(tokens / (typical_prompt + longest)))
    chosen = list(islice(cycle(prompts), count))
    missing = tokens - sum(map(len, chosen))
    passages = continue_prompts(model, chosen, new_tokens=min(max(math.ceil(missing / count), 1), longest))
    return _packed(passages, length, ending)


def _prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """Openings, with a question after every few where the model can chat."""
    prompts = [tokenizer.encode(opening).ids for opening in _OPENINGS]
    if "default" in tokenizer.config.templates:
        spacing = len(_OPENINGS) // len(_QUESTIONS) + 1
        for index, question in enumerate(_QUESTIONS):
            text = render_chat(Chat([{"role": "user", "content": question}]), tokenizer.config, "a plain question")
            prompts.insert(index * spacing + 1, tokenizer.bare_ids(text))
    return [prompt for prompt in prompts if prompt]


def _packed(passages: Sequence[list[int]], length: int, ending: list[int]) -> list[np.ndarray]:
    """Each window begins with a passage. Windows are filled up, since those of one length share a tape."""
    windows: list[list[int]] = [[]]
    for passage in passages:
        if len(windows[-1]) >= length:
            windows.append([])
        windows[-1].extend(chain(passage, ending))
    return [np.array([window[:length]], np.int64) for window in windows]
