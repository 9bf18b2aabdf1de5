"""CSV and TSV files with a header, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path

from calibrant.data.lines import MAX_LINE, read_lines
from calibrant.errors import CalibrantError

HeaderTest = Callable[[Sequence[str]], bool]  # whether these cells name a column that the caller is looking for
Cells = dict[str, str | None]
Row = tuple[int, Cells]

# What spreadsheets and their users write before a sum, in several languages.
_TOTALS = re.compile(
    r"((grand|sub)[ -]?)?tot(als?|aal|ale)( g[eé]n[eé]ral)?|sum(a|ma|me)?|somme|gesamt(ergebnis|summe)?|ergebnis|razem"
    r"|итого|всего|合计|总计|合計|總計|합계|average|mean|count|mittelwert|moyenne|promedio",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[\s+-]*[\d.,][\d\s.,'%]*")
_NUMBERS_REMEMBERED = 10_000
_SEPARATOR_LINE = re.compile(r"sep=(.)\n", re.IGNORECASE)  # as spreadsheets write it above the header
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)"(?=[\t\n])')
_FENCE = "```"  # it ends a table that was pasted from Markdown
_MOST_TITLE_LINES = 10
# Whether a TSV is quoted is told from this many lines. More are surer, and delay the first batch.
_LINES_INSPECTED = 2000


@dataclass(frozen=True)
class _HeaderLine:
    number: int  # of its line, from 1
    line: str
    separator: str

    @property
    def cells(self) -> list[str]:
        return next(csv.reader([self.line], delimiter=self.separator))

    @property
    def is_spaced(self) -> bool:
        """As in "id, text, label"."""
        return self.separator != "\t" and 0 < self.line.count(f"{self.separator} ") == len(self.cells) - 1

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_table(file: Path, is_header: HeaderTest) -> Iterator[Row]:
    """The line number and the cells of each row that holds data. A short row has None for those that it lacks."""
    return _without_totals(_rows(file, is_header))


def _without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    """Leaves out last rows such as "Total, 57". The text "total" with a label that other rows have is a sample."""
    suspects: list[Row] = []
    seen: set[tuple[str, str | None]] = set()
    for row in rows:
        _, cells = row
        if seen and _looks_like_totals(cells, seen):
            suspects.append(row)
            continue
        yield from suspects
        suspects = []
        yield row
        if len(seen) < _NUMBERS_REMEMBERED:
            seen.update((name, cell if _NUMBER.fullmatch(cell or "") else None) for name, cell in cells.items())


def _looks_like_totals(cells: Cells, seen: set[tuple[str, str | None]]) -> bool:
    (_, first), *others = [(name, cell) for name, cell in cells.items() if cell and cell.strip()] or [("", "")]
    if len(cells) < 2 or not _TOTALS.fullmatch(first.strip(" :")):
        return False
    return not others or (all(_NUMBER.fullmatch(cell) for _, cell in others) and not seen.issuperset(others))


def _rows(file: Path, is_header: HeaderTest) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    header = _find_header(file, is_header)
    if header is None:
        return
    is_quoted = header.separator != "\t" or header.line.startswith('"') or _tsv_is_quoted(file, header)
    rows = csv.reader(
        islice(read_lines(file), header.number - 1, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    number = header.number
    try:
        names = next(rows)
        number = header.number + rows.line_num
        for row in rows:
            if any(cell.strip() for cell in row) and row != [_FENCE]:
                yield number, _by_name(names, row, header.separator)
            number = header.number + rows.line_num
    except csv.Error as error:
        raise CalibrantError(f"{file}, line {number}: {error}. Correct its separators or quotes.") from error


def _by_name(names: Sequence[str], row: Sequence[str], separator: str) -> Cells:
    if len(names) == 1:
        return {names[0]: separator.join(row)}
    if any(cell.strip() for cell in row[len(names) :]):
        raise csv.Error(f"{len(row)} fields under a header of {len(names)}")
    cells: Cells = {}
    for index, name in enumerate(names):
        cells.setdefault(name, row[index] if index < len(row) else None)
    return cells


def _find_header(file: Path, is_header: HeaderTest) -> _HeaderLine | None:
    """The first line, or a later one that passes the test and has more cells than the titles above it."""
    first = None
    widest_title = 0
    for candidate in islice(_header_candidates(file), _MOST_TITLE_LINES):
        if candidate.width > widest_title and is_header(candidate.cells):
            return candidate
        first = first or candidate
        widest_title = max(widest_title, candidate.width)
    return first


def _header_candidates(file: Path) -> Iterator[_HeaderLine]:
    declared = None
    for number, line in enumerate(read_lines(file), 1):
        if match := _SEPARATOR_LINE.fullmatch(line):
            declared = match[1]
        elif line.strip() and not line.startswith("# "):
            candidate = _HeaderLine(number, line, declared or _separator(file, line))
            if candidate.width:
                yield candidate


def _separator(file: Path, header: str) -> str:
    """Only the header is sniffed, since the commas and quotation marks of sentences mislead the sniffer."""
    possible = ",\t;|" if file.suffix.lower() == ".csv" else "\t,;|"
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(possible, key=header.count, reverse=True)
    try:
        return sniffer.sniff(header[:4096], delimiters=possible).delimiter
    except csv.Error:
        return possible[0]  # a single column has no separator to find


def _tsv_is_quoted(file: Path, header: _HeaderLine) -> bool:
    """Whether quotation marks enclose cells, as csv.writer and spreadsheets have it, or are text, as in GLUE.

    A program that quotes leaves no mark outside a quoted cell, and quotes only cells that need it.
    """
    text = _from_first_quotation_mark(file, header)
    quoted = _QUOTED_CELL.findall(text)
    unquoted = _QUOTED_CELL.sub("", text)
    if not quoted or '"' in unquoted:
        return False
    tabs = header.line.count("\t")
    every_line_is_a_row = tabs > 0 and all(line.count("\t") == tabs for line in text.split("\n") if line)
    inside = "".join(quoted)
    if "\n" in inside:
        return not every_line_is_a_row  # otherwise a quotation merely runs over several rows
    quotes_commas = "," in inside and "," not in unquoted  # as Excel does
    return '"' in inside or "\t" in inside or quotes_commas


def _from_first_quotation_mark(file: Path, header: _HeaderLine) -> str:
    """Some lines from the first that has such a mark, ending where none is left open if that can be done."""
    rows = islice(read_lines(file), header.number, None)
    lines = []
    marks = 0
    for line in islice(dropwhile(lambda line: '"' not in line, rows), 2 * _LINES_INSPECTED):
        lines.append(line)
        marks += line.count('"')
        if len(lines) >= _LINES_INSPECTED and marks % 2 == 0:
            break
    return "".join(lines)
