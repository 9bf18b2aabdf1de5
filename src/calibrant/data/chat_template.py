"""Writes a chat as its model's template does, with transformers' tags, filters and functions.

A template is a program from the model's author. It runs in Jinja's sandbox, where it can reach neither files nor
Python, and within limits on its time and memory, which transformers does not set.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from calibrant.data.chats import Chat
from calibrant.data.hub import import_transformers
from calibrant.data.lines import MAX_LINE
from calibrant.data.tokenizer_config import TokenizerConfig
from calibrant.errors import CalibrantError, printable

_MAX_CHARACTERS = 2 * MAX_LINE
_MOST_SECONDS = 3  # of this thread's work on one chat, which takes a real template a millisecond
_DEADLINE = "the deadline"  # no template can spell this name, and so none can set it


def render_chat(chat: Chat, config: TokenizerConfig, origin: str) -> str:
    """A chat that awaits an answer ends with the assistant's opening, as it does when the model is used."""
    source = (chat.tools and config.templates.get("tool_use")) or config.templates.get("default")
    if not source:
        raise CalibrantError(
            f"{origin} is a chat, but the tokenizer has no chat template. Give --tokenizer as the folder or the name "
            "of a model that has one, or give plain text."
        )
    variables: dict[str, Any] = {"messages": chat.messages, "tools": chat.tools, "documents": None}
    variables[_DEADLINE] = time.thread_time() + _MOST_SECONDS
    pieces = []
    length = 0
    try:
        template = _compiled(source)
        for piece in template.generate(config.special_tokens, add_generation_prompt=chat.awaits_answer, **variables):
            pieces.append(piece)
            length += len(piece)
            _check_length(length)
    except Exception as error:  # a template can raise whatever Python can
        raise CalibrantError(
            f"The model's chat template fails on {origin}: {printable(str(error))[:300].rstrip('.')}. "
            "Correct that record or the template, or give plain text."
        ) from error
    return "".join(pieces)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Also refuses a template that runs on and on, or with whose operators a few characters could fill the memory."""

    intercepted_binops = frozenset({"*", "**", "+"})

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        return _bounded(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _check_length(abs(right) * len(str(left)))
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return _bounded(super().call_binop(context, operator, left, right))


@lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    import_transformers()
    from transformers.utils import chat_template_utils

    theirs = chat_template_utils._compile_jinja_template("").environment  # no public function gives it
    extensions = [type(extension) for extension in theirs.extensions.values()]
    sandbox = _Sandbox(trim_blocks=theirs.trim_blocks, lstrip_blocks=theirs.lstrip_blocks, extensions=extensions)
    sandbox.filters.update(theirs.filters)
    sandbox.globals.update(theirs.globals)
    sandbox.filters.update({"each_in_time": _each_in_time, "bounded": _bounded})
    template = sandbox.parse(source)
    for loop in list(template.find_all(jinja2.nodes.For)):
        loop.iter = _filtered(loop.iter, "each_in_time")
    for assignment in list(template.find_all(jinja2.nodes.Assign)):
        assignment.node = _filtered(assignment.node, "bounded")
    template.set_environment(sandbox)
    return sandbox.from_string(template)


def _filtered(node: jinja2.nodes.Node, name: str) -> jinja2.nodes.Filter:
    return jinja2.nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _each_in_time(context: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


def _check_time(context: Any) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise jinja2.TemplateError(f"it runs for longer than the limit of {_MOST_SECONDS} seconds")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > _MAX_CHARACTERS:
        raise jinja2.TemplateError(f"its text is longer than the limit of {_MAX_CHARACTERS >> 20} Mi characters")
