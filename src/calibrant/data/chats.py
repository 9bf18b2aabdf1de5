"""Recognises a conversation in a record, in the forms that people save, and gives it the form that templates take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calibrant.data.label_values import find_key
from calibrant.data.records import Record
from calibrant.errors import CalibrantError
from calibrant.files import parse_json

Message = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
_SYSTEM_KEYS = ("system", "system_prompt")
_PROMPT_KEYS = ("instruction", "prompt", "question", "query", "input")
_CONTEXT_KEYS = ("input", "context")
ANSWER_KEYS = ("output", "response", "completion", "answer", "chosen")

# As OpenAI, ShareGPT and Gemini name the parts of a message, and its author.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]  # each with a role, and nearly always a content
    tools: Any = None

    @property
    def awaits_answer(self) -> bool:
        return self.messages[-1]["role"] != "assistant"

    @property
    def as_plain_text(self) -> str:
        return "\n".join(message.get("content", "") for message in self.messages)


def chat_in(record: Record, column: str | None) -> Chat | None:
    """The record's list of messages: the record itself, that in `column`, or that under a usual key."""
    if not isinstance(record.value, Mapping):
        is_list = isinstance(record.value, list | tuple)
        return _chat(_messages(record.value, record.origin), {}, record.origin) if is_list else None
    fields = record.value
    if isinstance(fields.get("body"), Mapping):  # a request in one of OpenAI's batch files
        fields = fields["body"]
    if column:
        return _chat(_messages_under(fields, [column], record.origin), fields, record.origin)
    messages = _messages_under(fields, _CONVERSATION_KEYS, record.origin)
    if not messages:  # as TRL divides a conversation
        prompt = _messages_under(fields, _PROMPT_KEYS, record.origin)
        answer = _messages_under(fields, ANSWER_KEYS, record.origin)
        messages = answer if answer[: len(prompt)] == prompt else prompt + answer
    return _chat(messages, fields, record.origin)


def exchange_in(record: Record) -> Chat | None:
    """A prompt and its answer in columns of text, as Alpaca and Dolly have them, unless there is a finished text."""
    fields = record.value
    if not isinstance(fields, Mapping) or find_key(fields, ["text"]) is not None:
        return None
    prompt = prompt_in(fields)
    has_answers = find_key(fields, ANSWER_KEYS) is not None
    if not prompt or not (has_answers or find_key(fields, ["instruction"])):
        return None
    messages = []
    history = fields.get("history")
    for turn in history if isinstance(history, list) else ():
        if not (isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)):
            raise CalibrantError(f"{record.origin}: 'history' must hold pairs of a prompt and its answer. Correct it.")
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    messages.append({"role": "user", "content": prompt})
    if answer := _text_under(fields, ANSWER_KEYS):
        messages.append({"role": "assistant", "content": answer})
    return _chat(messages, fields, record.origin)


def prompt_in(fields: Mapping[Any, Any]) -> str:
    """An instruction or question, followed by what it is about. Empty if there is none."""
    key = find_key(fields, _PROMPT_KEYS)
    others = {name: value for name, value in fields.items() if name != key}
    prompt = _text_under(fields, _PROMPT_KEYS)
    context = _text_under(others, _CONTEXT_KEYS)
    return f"{prompt}\n\n{context}" if prompt and context else prompt


def names_a_chat(keys: Sequence[Any]) -> bool:
    return find_key(keys, (*_CONVERSATION_KEYS, "instruction")) is not None


def with_messages_joined(source: Iterable[Record]) -> Iterator[Record]:
    """Where each record is one message, a conversation runs to the end of its file or to the next system message."""
    turns: list[Record] = []
    for record in source:
        is_message = _is_message(record.value) and len(record.value) == 2
        if turns and (not is_message or record.file != turns[0].file or _role(record.value) == "system"):
            yield replace(turns[0], value=[turn.value for turn in turns])
            turns = []
        if is_message:
            turns.append(record)
        else:
            yield record
    if turns:
        yield replace(turns[0], value=[turn.value for turn in turns])


def _chat(messages: list[Message], fields: Mapping[Any, Any], origin: str) -> Chat | None:
    if not messages:
        return None
    system = _text_under(fields, _SYSTEM_KEYS)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(messages, _parsed(fields.get("tools"), origin) or None)


def _text_under(fields: Mapping[Any, Any], keys: Sequence[str]) -> str:
    value = fields.get(find_key(fields, keys))
    return value if isinstance(value, str) else ""


def _messages_under(fields: Mapping[Any, Any], keys: Sequence[str], origin: str) -> list[Message]:
    value = fields.get(find_key(fields, keys))
    if isinstance(value, str) and not any(f'"{key}"' in value or f"'{key}'" in value for key in _ROLE_KEYS):
        return []
    return _messages(_parsed(value, origin), origin)


def _parsed(value: Any, origin: str) -> Any:
    """A table holds a list as its JSON text."""
    if isinstance(value, str) and "".join(value[:100].split()).startswith(("[{", "[]")):
        return parse_json(value, f"The list in {origin}")
    return value


def _messages(value: Any, origin: str) -> list[Message]:
    if not isinstance(value, list | tuple) or not any(map(_is_message, value)):
        return []
    return [_message(given, origin) for given in value]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(_role(value)) and find_key(value, _CONTENT_KEYS) is not None


def _role(message: Mapping[Any, Any]) -> str:
    role = _text_under(message, _ROLE_KEYS).strip().lower()
    return _ROLES.get(role, role)


def _message(given: Any, origin: str) -> Message:
    """Other fields, such as tool calls, stay. Nulls go, since Parquet gives every message the fields of all."""
    if not isinstance(given, Mapping) or not _role(given):
        raise CalibrantError(f'{origin} has a message without a role. Write each as {{"role": ..., "content": ...}}.')
    message = {key: value for key, value in given.items() if value is not None}
    content_key = find_key(message, _CONTENT_KEYS)
    if content_key is not None:
        message["content"] = _content(message.pop(content_key), origin)
    if reasoning := _text_under(message, _REASONING_KEYS):  # templates know it under either name
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message | {"role": _role(given)}


def _content(content: Any, origin: str) -> str:
    """It may come in parts, of which only text can be given to a model that reads tokens."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise CalibrantError(f"{origin} has a message that holds more than text, such as an image. Give arrays.")
    return "".join(map(str, texts))
