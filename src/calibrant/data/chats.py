"""Recognises a conversation in a record, in the forms that people save, and gives it the form that templates take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calibrant.data.label_values import find_key
from calibrant.data.records import Record
from calibrant.errors import CalibrantError
from calibrant.support.files import parse_json

Message = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "systemInstruction", "system_instruction", "instructions")
_PROMPT_KEYS = ("instruction", "prompt", "question", "query", "input")
_CONTEXT_KEYS = ("input", "context")
ANSWER_KEYS = ("output", "response", "completion", "answer", "chosen", "preferred_output")
# What holds the request in the batch files of OpenAI, Anthropic, Gemini and Bedrock, and in OpenAI's preferences.
_REQUEST_KEYS = ("body", "params", "request", "modelInput", "input")
_CONVERSATION_IDS = ("conversation_id", "chat_id", "session_id", "thread_id", "dialog_id", "dialogue_id")

# As OpenAI, ShareGPT and Gemini name the parts of a message, and its author.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_HOW_TO_WRITE = 'Write each as {"role": ..., "content": ...}.'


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

    def turn_starts(self, text: str) -> tuple[int, ...]:
        """Where the first question and the first answer begin, in the text that a template made of the chat."""
        starts: dict[str, int] = {}
        position = 0
        for message in self.messages:
            content = message.get("content", "").strip()
            if content and (found := text.find(content, position)) >= 0:
                starts.setdefault(message["role"], found)
                position = found + len(content)
        return tuple(sorted(starts[role] for role in ("user", "assistant") if role in starts))


def chat_in(record: Record, column: str | None) -> Chat | None:
    """The record's list of messages: the record itself, that in `column`, or that under a usual key."""
    origin = record.origin
    if not isinstance(record.value, Mapping):
        return _chat(_messages(record.value, origin), {}, origin)
    fields = record.value
    if column is None or find_key(fields, [column]) is None:
        fields = _with_request(fields)
    if column:
        return _chat(_messages_under(fields, [column], origin), fields, origin)
    prompt = _messages_under(fields, _CONVERSATION_KEYS, origin)
    if prompt and prompt[-1]["role"] == "assistant":
        return _chat(prompt, fields, origin)
    # As TRL divides a conversation. Either part may be a plain text.
    prompt = prompt or _messages_under(fields, _PROMPT_KEYS, origin)
    answer = _messages_under(fields, ANSWER_KEYS, origin)
    if not (prompt or answer):
        return None
    if not prompt and answer[0]["role"] == "assistant":
        prompt = [*_history(fields, origin), *_turn("user", prompt_in(fields, origin))]
    answer = answer or _turn("assistant", _text_under(fields, ANSWER_KEYS, origin))
    return _chat(answer if answer[: len(prompt)] == prompt else prompt + answer, fields, origin)


def exchange_in(record: Record) -> Chat | None:
    """A prompt and its answer in columns of text, as Alpaca and Dolly have them, unless there is a finished text."""
    origin = record.origin
    if not isinstance(record.value, Mapping) or find_key(record.value, ["text"]) is not None:
        return None
    fields = _with_request(record.value)
    key = find_key(fields, _CONVERSATION_KEYS)
    if key is not None and isinstance(fields[key], list) and fields[key]:
        raise CalibrantError(f"{origin}: {key!r} holds no messages that can be read. {_HOW_TO_WRITE}")
    if find_key(fields, (*ANSWER_KEYS, *_SYSTEM_KEYS, "instruction", "history")) is None:
        return None
    prompt = _turn("user", prompt_in(fields, origin))
    answer = _turn("assistant", _text_under(fields, ANSWER_KEYS, origin))
    return _chat([*_history(fields, origin), *prompt, *answer], fields, origin) if prompt else None


def prompt_in(fields: Mapping[Any, Any], origin: str) -> str:
    """An instruction or question, followed by what it is about. Empty if there is none."""
    prompt = _text_under(fields, _PROMPT_KEYS, origin)
    contexts = [_text_under(fields, [key], origin) for key in _CONTEXT_KEYS] if prompt else []
    return "\n\n".join(dict.fromkeys(filter(None, [prompt, *contexts])))


def names_a_chat(keys: Sequence[Any]) -> bool:
    return find_key(keys, (*_CONVERSATION_KEYS, "instruction")) is not None


def with_messages_joined(source: Iterable[Record]) -> Iterator[Record]:
    """Where each record is one message, a conversation ends with its file or its id, or before a system message."""
    turns: list[Record] = []
    conversation = None
    for record in source:
        fields = record.value
        id_key = find_key(fields, _CONVERSATION_IDS) if isinstance(fields, Mapping) else None
        is_message = _is_message(fields) and (len(fields) == 2 or _role(fields) in _USUAL_ROLES)
        belongs_to = (record.file, fields[id_key] if id_key is not None else None)
        if turns and (not is_message or belongs_to != conversation or _role(fields) == "system"):
            yield replace(turns[0], value=[turn.value for turn in turns])
            turns = []
        conversation = belongs_to
        if is_message:
            keys = (find_key(fields, _ROLE_KEYS), find_key(fields, _CONTENT_KEYS))
            turns.append(replace(record, value={key: fields[key] for key in keys}))
        else:
            yield record
    if turns:
        yield replace(turns[0], value=[turn.value for turn in turns])


def _with_request(fields: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The fields of the request that a record wraps, and then its others."""
    if find_key(fields, ["text", *_CONVERSATION_KEYS]) is not None:
        return fields
    for key in _REQUEST_KEYS:
        request = fields.get(key)
        if isinstance(request, Mapping) and find_key(request, (*_CONVERSATION_KEYS, *_PROMPT_KEYS)) is not None:
            answers = {name: fields[name] for name in fields if name in ANSWER_KEYS and name != "response"}
            return {**answers, **request}
    return fields


def _chat(messages: list[Message], fields: Mapping[Any, Any], origin: str) -> Chat | None:
    if not messages:
        return None
    if messages[0]["role"] != "system":
        messages = [*_turn("system", _text_under(fields, _SYSTEM_KEYS, origin)), *messages]
    return Chat(messages, _parsed(fields.get("tools"), origin) or None)


def _turn(role: str, content: str) -> list[Message]:
    return [{"role": role, "content": content}] if content else []


def _history(fields: Mapping[Any, Any], origin: str) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of a prompt and its answer."""
    history = _parsed(fields.get("history"), origin)
    if messages := _messages(history, origin):
        return messages
    for turn in history if isinstance(history, list) else ():
        if not (isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)):
            raise CalibrantError(f"{origin}: 'history' must hold pairs of a prompt and its answer. Correct it.")
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return messages


def _text_under(fields: Mapping[Any, Any], keys: Sequence[str], origin: str) -> str:
    """That of the first of these keys that has any."""
    for key in keys:
        found = find_key(fields, [key])
        value = None if found is None else fields[found]
        if value is not None and (text := _content(value, origin)):
            return text
    return ""


def _messages_under(fields: Mapping[Any, Any], keys: Sequence[str], origin: str) -> list[Message]:
    key = find_key(fields, keys)
    value = None if key is None else fields[key]
    if isinstance(value, str) and not any(f'"{key}"' in value or f"'{key}'" in value for key in _ROLE_KEYS):
        return []
    return _messages([value] if _is_message(value) else _parsed(value, origin), origin)


def _parsed(value: Any, origin: str) -> Any:
    """A table holds a list as its JSON text."""
    if isinstance(value, str) and "".join(value[:100].split()).startswith(("[{", "[]", "[[")):
        return parse_json(value, f"The list in {origin}")
    return value


def _messages(value: Any, origin: str) -> list[Message]:
    if not isinstance(value, list | tuple) or not any(map(_is_message, value)):
        return []
    return [_message(given, origin) for given in value]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(_role(value)) and find_key(value, _CONTENT_KEYS) is not None


def _role(message: Mapping[Any, Any]) -> str:
    given = message.get(find_key(message, _ROLE_KEYS))
    role = given.strip().lower() if isinstance(given, str) else ""
    return _ROLES.get(role, role)


def _message(given: Any, origin: str) -> Message:
    """Other fields, such as tool calls, stay. Nulls go, since Parquet gives every message the fields of all."""
    if not isinstance(given, Mapping) or not _role(given):
        raise CalibrantError(f"{origin} has a message without a role. {_HOW_TO_WRITE}")
    message = {key: value for key, value in given.items() if value is not None}
    content_key = find_key(message, _CONTENT_KEYS)
    if content_key is not None:
        message["content"] = _content(message.pop(content_key), origin)
    reasoning = message.get(find_key(message, _REASONING_KEYS))
    if reasoning and isinstance(reasoning, str):  # templates know it under either name
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message | {"role": _role(given)}


def _content(content: Any, origin: str) -> str:
    """It may come in parts, of which only text can be given to a model that reads tokens."""
    if isinstance(content, Mapping) and "text" not in content:
        content = content.get(find_key(content, _CONTENT_KEYS))
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise CalibrantError(f"{origin} has a message that holds more than text, such as an image. Give arrays.")
    return ("" if any(isinstance(part, Mapping) for part in parts) else "\n").join(map(str, texts))
