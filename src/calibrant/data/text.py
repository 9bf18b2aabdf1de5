"""The reader of text files: plain lines, and records with a column of text. Records may also hold arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.data import records
from calibrant.data.chat_template import render_chat
from calibrant.data.chats import Chat, chat_in, names_a_chat
from calibrant.data.item import Item
from calibrant.data.label_values import AmbiguousLabels, class_names_in_cells, find_key, label_in_cell, label_key
from calibrant.data.lines import read_lines
from calibrant.data.matching import required_names
from calibrant.data.options import Data, LabelSource, label_source
from calibrant.data.prompts import for_decoder, for_text_to_text
from calibrant.data.records import Record, read_records
from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.data.tokenizer import Tokenizer
from calibrant.data.tokens import TokenInputs, tokenized
from calibrant.errors import CalibrantError, warn
from calibrant.support.files import parse_json

PLAIN_SUFFIXES = (".txt", ".raw")
SUFFIXES = (*PLAIN_SUFFIXES, *records.SUFFIXES)

_USUAL_COLUMNS = ("text", "sentence", "sentence1", "content", "prompt", "question", "review")
_USUAL_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
)


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    if data.tokenizer is None or _is_tokenized_already(files, data, specs):
        for file in files:
            yield from _arrays_in_records(file, data, specs)
        return
    try:
        classes = class_names_in_cells(_label_cells(for_text_to_text(_records(files, data), data), data))
    except CalibrantError as error:
        if data.labels is not None or isinstance(error, AmbiguousLabels):
            raise
        classes = ()  # the faulty record is reported if the reading gets that far
    yield from read_texts(_records(files, data), data, specs, classes)


def read_texts(
    source: Iterable[Record], data: Data, specs: Sequence[InputSpec], classes: tuple[str, ...] = ()
) -> Iterator[Item]:
    """The token inputs for records that are texts, or that have a column of text."""
    inputs = TokenInputs.of(specs, data)
    tokenizer = Tokenizer(data.tokenizer)
    if inputs.is_decoder:
        source = for_decoder(source, data, has_template=bool(tokenizer.config.templates))
    else:
        source = for_text_to_text(source, data)
    return tokenized(_samples(source, data, inputs, tokenizer, classes), tokenizer, data, inputs)


def _is_tokenized_already(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> bool:
    """Whether the records hold the model's inputs. A tokenizer that merely came with the model is then not needed."""
    if data.model_folder is None or data.tokenizer != data.model_folder or data.text_column:
        return False
    suffix = files[0].suffix.lower()
    if suffix not in records.SUFFIXES or suffix in records.TABLE_SUFFIXES:
        return False
    first = next(_records(files[:1], data), None)
    return first is not None and isinstance(first.value, Mapping) and set(required_names(specs)) <= first.value.keys()


def _arrays_in_records(file: Path, data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    if file.suffix.lower() in (*PLAIN_SUFFIXES, *records.TABLE_SUFFIXES):
        raise CalibrantError(f"{file} is text, which needs a tokenizer. Give --tokenizer.")
    column = data.labels if label_source(data) is LabelSource.COLUMN else None
    for record in read_records(file, is_header=lambda cells: True):
        if not isinstance(record.value, Mapping) or not any(spec.name in record.value for spec in specs):
            raise CalibrantError(f"{record.origin} has no key {specs[0].name!r}. If it holds text, give --tokenizer.")
        # Only what can be used is taken, since a Parquet file reads a column when it is.
        keys = [*(spec.name for spec in specs), label_key(list(record.value), column, record.origin)]
        yield Item(record.origin, {key: record.value[key] for key in keys if key in record.value}, file=file)


def _records(files: Sequence[Path], data: Data) -> Iterator[Record]:
    for file in files:
        if file.suffix.lower() in records.SUFFIXES:
            yield from read_records(file, partial(_names_a_text, wanted=data.text_column))
        else:
            yield from _text_file(file, data.text_column)


def _text_file(file: Path, wanted: str | None) -> Iterator[Record]:
    """A text a line, unless it holds records: spreadsheets save their tables as .txt too."""
    lines = [line.strip() for line in islice(read_lines(file), 2)]
    if not lines:
        return iter(())
    is_header = partial(_names_a_text, wanted=wanted)
    if lines[0].startswith('{"'):
        with suppress(CalibrantError):
            if is_header(list(parse_json(lines[0], file))):
                return records.json_lines(file)
    for separator in "\t,;":
        cells = [cell.strip(' "') for cell in lines[0].split(separator)] if len(lines) == 2 else []
        are_names = separator == "\t" or (all(map(str.isidentifier, cells)) and f"{separator} " not in lines[0])
        if len(cells) > 1 and are_names and separator in lines[1] and is_header(cells):
            return records.table_rows(file, is_header)
    return _plain_lines(file)


def _plain_lines(file: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file), 1):
        text = line.removesuffix("\n")
        if number == 1 and _looks_structured(text):
            warn(
                f"{file} is read as one text a line, but begins like JSON or a table. If it is one, rename it to match."
            )
        yield Record(f"{file}, line {number}", text, file)


def _looks_structured(first_line: str) -> bool:
    is_json = first_line.strip() in ("[", "{") or first_line.startswith(('{"', '[{"', '["'))
    cells = first_line.replace("\t", ",").split(",")
    return is_json or (len(cells) > 1 and _names_a_text(cells, None))


def _samples(
    source: Iterable[Record], data: Data, inputs: TokenInputs, tokenizer: Tokenizer, classes: tuple[str, ...]
) -> Iterator[Sample]:
    """A sample for each record whose text is not blank."""
    labels_from = label_source(data)
    columns_by_keys: dict[tuple[Any, ...], list[Any]] = {}
    for record in source:
        cells = [record.value]
        if chat := _chat(record, data, tokenizer):
            cells = [render_chat(chat, tokenizer.config, record.origin)]
        elif isinstance(record.value, Mapping):
            keys = tuple(record.value)
            if keys not in columns_by_keys:
                columns_by_keys[keys] = _text_columns(record, data.text_column, inputs.takes_pairs)
            cells = [record.value[column] for column in columns_by_keys[keys]]
        texts = [_as_text(cell, record) for cell in cells]
        if not any(text.strip() for text in texts):
            continue
        label = label_in_cell(_label_cell(record, data, labels_from), classes)
        yield Sample(
            record.origin,
            label=label,
            text=texts[0],
            second_text=texts[1] if len(texts) == 2 else None,
            file=record.file,
            classes=classes,
            is_chat=chat is not None,
            turn_starts=chat.turn_starts(texts[0]) if chat else (),
        )


def _chat(record: Record, data: Data, tokenizer: Tokenizer) -> Chat | None:
    """Some sets hold each chat as a finished text too, which serves a model without a template."""
    chat = chat_in(record, data.text_column)
    if chat is None or tokenizer.config.templates or data.text_column:
        return chat
    has_text = isinstance(record.value, Mapping) and find_key(record.value, ["text"]) is not None
    return None if has_text else chat


def _as_text(cell: Any, record: Record) -> str:
    if cell is None and record.is_table_row:
        raise CalibrantError(f"{record.origin} has fewer fields than the header. Correct its separators or quotes.")
    if not isinstance(cell, str | None):
        raise CalibrantError(f"{record.origin} holds {type(cell).__name__}, not text. Name the key with --text-column.")
    # A text that was cut short may end in half of a surrogate pair, which tokenizers refuse.
    return (cell or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _label_cells(source: Iterable[Record], data: Data) -> Iterator[Any]:
    """The labels as the records hold them. It stops at once where there is no column of labels."""
    labels_from = label_source(data)
    for index, record in enumerate(source):
        cell = _label_cell(record, data, labels_from)
        if index == 0 and cell is None and labels_from is not LabelSource.COLUMN:
            return
        yield cell


def _label_cell(record: Record, data: Data, labels_from: LabelSource) -> Any:
    fields = record.value if isinstance(record.value, Mapping) else {}
    if labels_from is LabelSource.CARRIED:
        return fields.get(label_key(list(fields), None, record.origin))
    if labels_from is LabelSource.COLUMN and record.value != "":
        return fields[label_key(list(fields), data.labels, record.origin)]
    return None


def _text_columns(record: Record, wanted: str | None, takes_pairs: bool) -> list[Any]:
    """The one column that holds the text, or the two that hold a pair."""
    keys = list(record.value)
    if wanted:
        columns = _named_columns(keys, wanted)
    elif len(keys) == 1 and not record.is_table_row:  # a table's only column name may be its first text
        columns = keys
    else:
        columns = _usual_columns(keys, takes_pairs, record)
    if not columns:
        missing = f"no column {wanted!r}" if wanted else "no column that is plainly the text"
        choices = ", ".join(str(key).strip().lower() for key in keys)[:300]
        where = record.file if record.is_table_row else record.origin
        raise CalibrantError(f"{where} has {missing}. Give --text-column, one of: {choices}.")
    return columns


def _usual_columns(keys: Sequence[Any], takes_pairs: bool, record: Record) -> list[Any]:
    single = find_key(keys, _USUAL_COLUMNS)
    pair = _usual_pair(keys)
    if not pair or (single is not None and single not in pair):
        return [] if single is None else [single]
    if takes_pairs:
        return pair
    used = pair[0] if single is None else single
    warn(
        f"{record.file or 'The data'} holds pairs of texts, {pair[0]!r} and {pair[1]!r}, but the model is not known "
        f"to take pairs, so only {used!r} is read. Give --text-column {pair[0]},{pair[1]} for pairs, or name one."
    )
    return [used]


def _usual_pair(keys: Sequence[Any]) -> list[Any]:
    for names in _USUAL_PAIRS:
        if columns := _all_of(keys, names):
            return columns
    return []


def _named_columns(keys: Sequence[Any], wanted: str) -> list[Any]:
    """A column may itself have a comma in its name."""
    return _all_of(keys, [wanted]) or _all_of(keys, wanted.split(",", 1))


def _all_of(keys: Sequence[Any], names: Sequence[str]) -> list[Any]:
    columns = [find_key(keys, [name]) for name in names]
    return [] if None in columns else columns


def _names_a_text(cells: Sequence[str], wanted: str | None) -> bool:
    if wanted:
        return bool(_named_columns(cells, wanted))
    return find_key(cells, _USUAL_COLUMNS) is not None or bool(_usual_pair(cells)) or names_a_chat(cells)
