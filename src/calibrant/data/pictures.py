"""Chats with images, for a vision-language model: from a folder of images, or from records that name or hold some."""

from __future__ import annotations

import base64
import binascii
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from calibrant.data import records
from calibrant.data.chats import Chat, Message, chat_in, exchange_in, prompt_in
from calibrant.data.images.decoding import ImageReader, decoded_image
from calibrant.data.kinds import KIND_BY_SUFFIX, Kind
from calibrant.data.label_values import find_key
from calibrant.data.options import Data
from calibrant.data.records import Record
from calibrant.data.sources import listing_of
from calibrant.errors import CalibrantError

_MARK = "<image>"  # an image's place in a message, as LLaVA's data has it
_IMAGE_KEYS = ("image", "images", "image_path", "image_url", "file_name")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url")
_CAPTION_KEYS = ("caption", "text")
# For an image that comes without words. The answer fits any picture, and leaves the model much to predict from it.
_QUESTION = "Describe this image."
_ANSWER = (
    "The image shows a scene with one main subject. In the centre there is an object, and its colour stands out. "
    "On the left there are some details, and on the right there are others. The background is a place that tells "
    "where the picture was taken. The light suggests the time of day, and the mood is clear."
)


@dataclass(frozen=True)
class IllustratedChat:
    """One that may have no images. Where it has, each message's content is a list of parts, as processors take it."""

    origin: str
    chat: Chat
    sources: Sequence[Any]  # of its images, in order
    folder: Path  # which their paths start from

    def images(self) -> list[Image.Image]:
        return [self._image(source) for source in self.sources]

    def _image(self, source: Any) -> Image.Image:
        if isinstance(source, Image.Image):
            return source.convert("RGB")
        if isinstance(source, str) and source.startswith("data:"):
            try:
                source = base64.b64decode(source.partition(",")[2])
            except binascii.Error as error:
                raise CalibrantError(f"{self.origin} has an image that is not valid base64. Correct it.") from error
        if isinstance(source, bytes):
            return decoded_image(io.BytesIO(source), self.origin)
        if not isinstance(source, str | Path) or str(source).startswith(("http://", "https://")):
            raise CalibrantError(f"{self.origin} has an image that is not here. Download it, and give its path.")
        file = self.folder / str(source).removeprefix("file://")
        return ImageReader([file]).read(file, channels=3)


def has_images(data: Data | None) -> bool:
    """A stream is never looked into, since that would use it up."""
    return data is not None and any(_image_sources(record.value) for record in _records(data))


def illustrated_chats(data: Data) -> Iterator[IllustratedChat]:
    """One for each record. No image is read yet."""
    for record in _records(data):
        sources = _image_sources(record.value)
        chat = _chat(Record(record.origin, _with_marks(record.value, [])), data.text_column, bool(sources))
        folder = record.file.parent if record.file else Path()
        yield IllustratedChat(record.origin, _with_parts(chat, len(sources), record.origin), sources, folder)


def _records(data: Data) -> Iterator[Record]:
    listing = listing_of(data, specs=())
    if listing is None:
        values = data.source if isinstance(data.source, list | tuple) else ()
        yield from (Record(f"sample {index}", _as_fields(value)) for index, value in enumerate(values))
        return
    for file in listing.files:
        if KIND_BY_SUFFIX.get(file.suffix.lower()) is Kind.IMAGES:
            yield Record(str(file), {"image": file.name}, file)
        elif file.suffix.lower() in records.SUFFIXES:
            yield from records.read_records(file, is_header=lambda cells: True)


def _as_fields(value: Any) -> Any:
    return {"image": value} if isinstance(value, Image.Image) else value


def _image_sources(value: Any) -> list[Any]:
    """Those in a record's messages. Where a part only marks an image's place, the record's own list gives the next."""
    key = find_key(value, _IMAGE_KEYS) if isinstance(value, Mapping) else None
    own = [] if key is None else value[key] or []
    listed = list(map(_source, own if isinstance(own, list) else [own]))
    in_messages: list[Any] = []
    _with_marks(value, in_messages)
    return [each if each is not None or not listed else listed.pop(0) for each in in_messages] + listed


def _source(given: Any) -> Any:
    """Out of the wrappers of OpenAI, of transformers and of Hugging Face's data sets."""
    if not isinstance(given, Mapping):
        return given
    return _source(next((given[key] for key in _SOURCE_KEYS if given.get(key) is not None), None))


def _with_marks(value: Any, sources: list[Any]) -> Any:
    """The record with a mark in place of each part that is an image, whose source is added to `sources`."""
    if isinstance(value, list):
        return [_with_marks(each, sources) for each in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("type") in _IMAGE_PARTS:
        sources.append(_source(value))
        return {"text": _MARK}
    return {key: _with_marks(each, sources) for key, each in value.items()}


def _chat(record: Record, column: str | None, is_illustrated: bool) -> Chat:
    if chat := chat_in(record, column) or exchange_in(record):
        return chat
    fields = record.value if isinstance(record.value, Mapping) else {"text": record.value}
    key = find_key(fields, [column] if column else _CAPTION_KEYS)
    text = fields[key] if key is not None and isinstance(fields[key], str) else ""
    question = prompt_in(fields, record.origin)
    if is_illustrated:
        return Chat(
            [{"role": "user", "content": question or _QUESTION}, {"role": "assistant", "content": text or _ANSWER}]
        )
    if not (question or text):
        raise CalibrantError(f"{record.origin} has neither an image nor a text. Correct it, or give --text-column.")
    return Chat([{"role": "user", "content": question or text}])


def _with_parts(chat: Chat, image_count: int, origin: str) -> Chat:
    """Without marks, the images come before the first question."""
    messages: list[Message] = [dict(message) for message in chat.messages]
    marks = sum(message.get("content", "").count(_MARK) for message in messages)
    if not marks:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = _MARK * image_count + first.get("content", "")
    elif marks != image_count:
        raise CalibrantError(f"{origin} has {image_count} images, and places for {marks}. Give one for each {_MARK}.")
    for message in messages:
        first_text, *after_images = message.get("content", "").split(_MARK)
        parts = [{"type": "text", "text": first_text}]
        for text in after_images:
            parts += [{"type": "image"}, {"type": "text", "text": text.removeprefix("\n")}]
        message["content"] = [part for part in parts if part.get("text") != ""] or parts
    return Chat(messages, chat.tools)
