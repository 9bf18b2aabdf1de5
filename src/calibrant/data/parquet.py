"""The rows of a Parquet file. A column is read only once a row is asked for it, so the others cost nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from calibrant.data.damage import reporting_damage
from calibrant.errors import import_extra

_ROWS_AT_ONCE = 256


def read_parquet(file: Path) -> Iterator[Mapping[str, Any]]:
    """Ask each row for its values before going on to the next: going back reads a column again from its start."""
    parquet = import_extra("pyarrow.parquet", "text")
    with reporting_damage(file):
        table = parquet.ParquetFile(file)
        columns = {name: _Column(file, table, name) for name in table.schema_arrow.names}
    return (_Row(columns, index) for index in range(table.metadata.num_rows))


class _Column:
    def __init__(self, file: Path, table: Any, name: str) -> None:
        self._file = file
        self._table = table
        self._name = name
        self._parts: Iterator[Any] | None = None
        self._first = 0  # the row of the first of `_values`
        self._values: list[Any] = []

    def at(self, row: int) -> Any:
        if self._parts is None or row < self._first:
            self._parts = self._table.iter_batches(_ROWS_AT_ONCE, columns=[self._name])
            self._first = 0
            self._values = []
        while row >= self._first + len(self._values):
            self._first += len(self._values)
            with reporting_damage(self._file):
                values = next(self._parts).column(self._name)
                self._values = values.cast(_in_microseconds(values.type), safe=False).to_pylist()
        return self._values[row - self._first]


class _Row(Mapping[str, Any]):
    def __init__(self, columns: Mapping[str, _Column], index: int) -> None:
        self._columns = columns
        self._index = index

    def __getitem__(self, name: str) -> Any:
        return self._columns[name].at(self._index)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _in_microseconds(kind: Any) -> Any:
    """Python's times hold no nanoseconds, which each message of a logged chat may have."""
    arrow = import_extra("pyarrow", "text")
    if arrow.types.is_struct(kind):
        return arrow.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
        return arrow.large_list(_in_microseconds(kind.value_type))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if arrow.types.is_timestamp(kind):
        return arrow.timestamp("us")
    return arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")
