"""Text files: plain lines, JSON Lines, and tables with a text column."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from calibrant.data.item import Item
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.data.tokens import tokenized
from calibrant.errors import CalibrantError
from calibrant.files import encoding_of, parse_json

MAX_LINE = 16 << 20
_USUAL_COLUMNS = ("text", "sentence", "sentence1", "content", "prompt", "question", "review")


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    if data.tokenizer is not None:
        texts = (text for file in files for text in PARSERS.get(file.suffix.lower(), _plain)(file, data.text_column))
        yield from tokenized(texts, data, specs)
        return
    for file in files:
        if PARSERS[file.suffix.lower()] is not _json_texts:
            raise CalibrantError(f"{file} is text, which needs a tokenizer. Give --tokenizer.")
        for origin, record in _json_records(file):
            if not isinstance(record, dict) or not any(spec.name in record for spec in specs):
                raise CalibrantError(f"{origin} has no key {specs[0].name!r}. If it holds text, give --tokenizer.")
            yield Item(origin, record)


def _lines(file: Path) -> Iterator[str]:
    with file.open("rb") as start:
        encoding = encoding_of(start.read(2))
    try:
        with file.open(encoding=encoding) as stream:
            while line := stream.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise CalibrantError(f"{file} has a line longer than the limit of {MAX_LINE >> 20} MiB. Split it.")
                if "\0" in line:
                    raise CalibrantError(f"{file} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                yield line
    except UnicodeError as error:
        raise CalibrantError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def _plain(file: Path, column: str | None) -> Iterator[str]:
    return (line.rstrip("\n") for line in _lines(file))


def _json_records(file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield f"{file}, line {number}", parse_json(line, f"{file}, line {number}")


def _json_texts(file: Path, column: str | None) -> Iterator[str]:
    for origin, record in _json_records(file):
        if isinstance(record, dict):
            keys = list(record)
            record = record[keys[0 if len(keys) == 1 and not column else _column(keys, column, origin)]]
        if not isinstance(record, str | None):
            raise CalibrantError(f"{origin} holds {type(record).__name__}, not text. Name the key with --text-column.")
        yield record or ""


def _table(file: Path, column: str | None) -> Iterator[str]:
    lines = _lines(file)
    header = next((line for line in lines if line.strip() and not line.startswith("# ")), None)
    if header is None:
        return
    if header.lower().startswith("sep=") and len(header.rstrip("\n")) == 5:  # as spreadsheets write it
        separator, header = header[4], next(lines, "")
    else:
        separator = max("\t,;|" if file.suffix.lower() == ".tsv" else ",\t;|", key=header.count)
    # In tab-separated files a quotation mark is text, unless the header shows otherwise.
    quoting = csv.QUOTE_NONE if separator == "\t" and not header.startswith('"') else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    rows = csv.reader(chain([header], lines), delimiter=separator, quoting=quoting, strict=True)  # type: ignore[arg-type]
    try:
        names = next(rows, [])
        index = _column(names, column, file)
        for row in rows:
            if len(names) == 1:
                yield separator.join(row)
            elif any(cell.strip() for cell in row):
                if len(row) <= index or any(cell.strip() for cell in row[len(names) :]):
                    raise csv.Error(f"{len(row)} fields under a header of {len(names)}")
                yield row[index]
    except csv.Error as error:
        raise CalibrantError(f"{file}, line {rows.line_num}: {error}. Correct its separators or quotes.") from error


def _column(names: Iterable[str], wanted: str | None, origin: object) -> int:
    plain = [name.strip().lower() for name in names]
    for name in [wanted.strip().lower()] if wanted else _USUAL_COLUMNS:
        if name in plain:
            return plain.index(name)
    missing = f"no column {wanted!r}" if wanted else "no column that is plainly the text"
    raise CalibrantError(f"{origin} has {missing}. Give --text-column, one of: {', '.join(plain)[:300]}.")


PARSERS: dict[str, Callable[[Path, str | None], Iterator[str]]] = {
    ".txt": _plain,
    ".raw": _plain,
    ".jsonl": _json_texts,
    ".ndjson": _json_texts,
    ".csv": _table,
    ".tsv": _table,
}
