"""Files of records: tables, JSON, JSON Lines and Parquet. Texts, arrays and labels are all read from these."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.data.lines import read_lines
from calibrant.data.parquet import read_parquet
from calibrant.data.tables import HeaderTest, read_table
from calibrant.errors import CalibrantError
from calibrant.support.files import parse_json, read_json

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
SUFFIXES = (*TABLE_SUFFIXES, *JSON_LINES_SUFFIXES, ".json", ".parquet")
MAX_JSON_BYTES = 1 << 30  # a .json file cannot be streamed


@dataclass(frozen=True)
class Record:
    """One row, line or element of a file."""

    origin: str  # such as "dev.tsv, line 12"
    value: Any  # a mapping by column or key; in JSON, also a bare value
    file: Path | None = None
    is_table_row: bool = False


def read_records(file: Path, is_header: HeaderTest) -> Iterator[Record]:
    """The records of a file with one of `SUFFIXES`. `is_header` tells a table's header from a title above it."""
    suffix = file.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return table_rows(file, is_header)
    if suffix == ".parquet":
        return (Record(f"{file}, row {index}", row, file) for index, row in enumerate(read_parquet(file)))
    if is_json_document(file):
        return records_in_document(read_json(file, MAX_JSON_BYTES), file)
    return json_lines(file)


def table_rows(file: Path, is_header: HeaderTest) -> Iterator[Record]:
    for number, cells in read_table(file, is_header):
        yield Record(f"{file}, line {number}", cells, file, is_table_row=True)


def is_json_document(file: Path) -> bool:
    """Whether the file holds one JSON value. The suffix does not tell: Hugging Face saves JSON Lines as .json."""
    suffix = file.suffix.lower()
    if suffix in JSON_LINES_SUFFIXES:
        first_line = next(read_lines(file), "").strip()
        if first_line != "[" and not first_line.startswith("[{"):
            return False
    elif suffix != ".json":
        return False
    try:
        return len(list(islice(json_lines(file), 2))) < 2
    except CalibrantError:
        return True


def records_in_document(document: Any, file: Path) -> Iterator[Record]:
    for number, value in enumerate(_elements(document, file), 1):
        yield Record(f"{file}, record {number}", value, file)


def _elements(document: Any, file: Path) -> list[Any]:
    """A list of records, which may stand under a key as in {"data": [...]}, or be given column by column."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and document:
        values = list(document.values())
        lists = [value for value in values if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(element, dict) for element in lists[0]):
            return lists[0]
        if len(lists) == len(values) and len({len(column) for column in lists}) == 1:
            return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return _elements_of_dicts(document)
        if not lists:
            return [document]
    raise CalibrantError(f'{file} holds no list of records. Save it as [{{"text": ...}}, ...] or as JSON Lines.')


def _elements_of_dicts(document: dict[str, dict[str, Any]]) -> list[Any]:
    """Records by id, or columns by row number as pandas saves them."""
    inner_keys = list(next(iter(document.values())))
    if all(key.isdecimal() for key in inner_keys):
        return [{name: column[row] for name, column in document.items()} for row in inner_keys]
    return list(document.values())


def json_lines(file: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            origin = f"{file}, line {number}"
            yield Record(origin, parse_json(line, origin), file)
