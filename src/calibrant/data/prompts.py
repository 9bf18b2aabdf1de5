"""Records of prompts and answers. A decoder reads both; a text-to-text model reads the one and is to give the other."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from calibrant.data.chats import ANSWER_KEYS, chat_in, exchange_in, prompt_in, with_messages_joined
from calibrant.data.label_values import find_key, label_key
from calibrant.data.model_config import read_model_config
from calibrant.data.options import Data
from calibrant.data.records import Record

_SOURCE_COLUMNS = ("source", "src", "source_text", "input_text", "inputs", "article", "document", "dialogue")
_REFERENCE_COLUMNS = ("reference", "tgt", "target_text", "summary", "highlights")


def for_decoder(source: Iterable[Record], data: Data, has_template: bool) -> Iterator[Record]:
    """Each prompt with its answer as a chat, or as one text if the model has no template."""
    if data.text_column:
        yield from source
        return
    for record in with_messages_joined(source) if has_template else source:
        exchange = None if chat_in(record, None) else exchange_in(record)
        if exchange is None:
            yield record
        elif has_template:
            yield replace(record, value={"messages": exchange.messages, "tools": exchange.tools})
        else:
            yield replace(record, value=exchange.as_plain_text)


def for_text_to_text(source: Iterable[Record], data: Data) -> Iterable[Record]:
    """Each prompt under "text", and its answer under "label". For any other model, the records as they are."""
    if not read_model_config(data.model_folder).is_encoder_decoder:
        return source
    return (_as_prompt(record, data) for record in source)


def _as_prompt(record: Record, data: Data) -> Record:
    if not isinstance(record.value, Mapping):
        return record
    fields = ChainMap({}, cast(Any, record.value))  # no copy, which would read every column of a Parquet file
    if isinstance(fields.get("translation"), Mapping):  # as WMT and OPUS hold their languages
        fields.update(fields["translation"])
    if not data.text_column and find_key(fields, ["text"]) is None:
        source = find_key(fields, _SOURCE_COLUMNS)
        if prompt := prompt_in(fields, record.origin):
            fields["text"] = prompt
        elif source is not None:
            fields["text"] = fields[source]
    answer = find_key(fields, (*ANSWER_KEYS, *_REFERENCE_COLUMNS))
    if answer is not None and label_key(list(fields), None, record.origin) is None:
        fields["label"] = fields[answer]
    return replace(record, value=fields)
