"""Reads a file of labels, as a list in the order of the samples or as a dict by file name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data import audio, records
from calibrant.data.file_names import plain_name
from calibrant.data.label_values import class_names_in_cells, find_key, label_in_cell, label_key
from calibrant.data.lines import read_lines
from calibrant.data.numpy_files import open_npy
from calibrant.data.records import Record, is_json_document, read_records, records_in_document
from calibrant.data.sample import Boxes
from calibrant.errors import CalibrantError, some_names
from calibrant.support.files import existing_file, read_json

LabelValues = Sequence[Any] | np.ndarray | dict[str, Any]

_NAME_COLUMNS = ("file", "filename", "file_name", "path", "file_path", "filepath", "image", "image_path", "image_name")
_OTHER_LABEL_COLUMNS = ("class", "category", "class_id", "class_name", "score")
_TRANSCRIPT_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalized_text", "reference")


def read_labels(path: Path, data_files: Sequence[Path]) -> LabelValues:
    """`data_files` tell which column of a table holds file names, whatever it is called."""
    file = existing_file(path)
    suffix = file.suffix.lower()
    if suffix == ".npy":
        return np.atleast_1d(open_npy(file).whole())
    known = _KnownFiles(data_files)
    if suffix not in records.SUFFIXES:
        return _from_lines(file, known)
    if not is_json_document(file):
        return _from_records(list(read_records(file, partial(_is_header, known=known))), file, known)
    document = read_json(file, records.MAX_JSON_BYTES)
    if isinstance(document, dict) and "annotations" in document and "images" in document:
        return _from_coco(document, file)
    if isinstance(document, dict) and known.any_among(document):
        return _by_name(list(document), list(document.values()), file)
    return _from_records(list(records_in_document(document, file)), file, known)


class _KnownFiles:
    def __init__(self, files: Sequence[Path]) -> None:
        self.are_audio = any(file.suffix.lower() in audio.SUFFIXES for file in files)
        self._names = {plain_name(file.name).name for file in files}
        # A lone file called 1.npy is not what a column of row numbers refers to.
        self._stems = {plain_name(file.name).stem for file in files} if len(files) > 1 else set()

    def any_among(self, cells: Iterable[Any]) -> bool:
        """Whether one of the cells names a data file, with or without its suffix."""
        names = (plain_name(cell).name for cell in cells)
        return any(name in self._names or name in self._stems for name in names)

    def has(self, cell: str) -> bool:
        """Whether the cell names a data file in full. Lists of transcripts tend to leave the suffix out."""
        name = plain_name(cell).name
        return name in self._names or (self.are_audio and name in self._stems)


def _is_header(cells: Sequence[str], known: _KnownFiles) -> bool:
    return _label_column(cells, known) is not None


def _label_column(keys: Sequence[str], known: _KnownFiles) -> str | None:
    others = (*_TRANSCRIPT_COLUMNS, *_OTHER_LABEL_COLUMNS) if known.are_audio else _OTHER_LABEL_COLUMNS
    return label_key(keys, None, "") or find_key(keys, others)


def _from_lines(file: Path, known: _KnownFiles) -> LabelValues:
    """One label a line, or a file name and a label as in ImageNet's val.txt and in Kaldi's transcripts."""
    lines = [line.strip() for line in read_lines(file) if line.strip()]
    if known.are_audio:
        rows = [_name_and_transcript(line) for line in lines]
        if known.any_among(name for name, _ in rows):
            return _by_name([name for name, _ in rows], [text for _, text in rows], file)
    rows = [line.rsplit(maxsplit=1) for line in lines]
    if all(len(row) == 2 for row in rows) and known.any_among(name for name, _ in rows):
        return _by_name([name for name, _ in rows], [cell for _, cell in rows], file)
    return _in_cells(lines)


def _name_and_transcript(line: str) -> list[str]:
    """They are apart by a tab or a bar, which lets the name have spaces, or else by the first space."""
    separator = re.search(r"[\t|]", line) or re.search(r"\s|$", line)
    assert separator
    return [line[: separator.start()], line[separator.end() :]]


def _from_records(rows: Sequence[Record], file: Path, known: _KnownFiles) -> LabelValues:
    values = [row.value for row in rows]
    if not values or not all(isinstance(value, Mapping) for value in values):
        return _in_cells(values)
    keys = [key for key in values[0] if key.strip()]
    if rows[0].is_table_row and any(known.has(key) for key in keys):  # there is no header
        values.insert(0, {key: key for key in keys})

    def column(key: str) -> list[Any]:
        return [value.get(key) for value in values]

    labels = _label_column(keys, known)
    others = [key for key in keys if key != labels]
    names = find_key(others, _NAME_COLUMNS) or next((key for key in others if known.any_among(column(key))), None)
    if labels is None:
        candidates = [key for key in keys if key != names]
        if len(candidates) != 1:
            raise CalibrantError(
                f"{file} has no column that is plainly the label, among {some_names(keys)}. Name one of them 'label'."
            )
        labels = candidates[0]
    if names is None:
        return _in_cells(column(labels))
    return _by_name(column(names), column(labels), file)


def _in_cells(cells: Sequence[Any]) -> list[Any]:
    classes = class_names_in_cells(cells)
    return [label_in_cell(cell, classes) for cell in cells]


def _by_name(names: Sequence[Any], cells: Sequence[Any], file: Path) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for name, label in zip(map(str, names), _in_cells(cells), strict=True):
        if name in labels and not np.array_equal(labels[name], label):
            raise CalibrantError(f"{file} gives {name!r} two labels, {labels[name]!r} and {label!r}. Keep one.")
        labels[name] = label
    return labels


def _from_coco(document: dict[str, Any], file: Path) -> dict[str, Boxes]:
    """The boxes of each image. Crowds are left out, since COCO's own evaluation does not ask for them to be found."""
    try:
        categories = {int(category["id"]): str(category["name"]) for category in document.get("categories", ())}
        objects: dict[Any, list[Any]] = {image["id"]: [] for image in document["images"]}
        for annotation in document["annotations"]:
            if not annotation.get("iscrowd"):
                objects.setdefault(annotation["image_id"], []).append(annotation)
        return {image["file_name"]: _boxes(image, objects[image["id"]], categories) for image in document["images"]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CalibrantError(
            f"{file} is not a COCO file of boxes ({error!r}). Each image needs id, file_name, width and height, and "
            "each annotation image_id, category_id and bbox."
        ) from error


def _boxes(image: dict[str, Any], annotations: Sequence[Any], categories: dict[int, str]) -> Boxes:
    size = np.array([image["width"], image["height"]], float)
    if not (size > 0).all():
        raise ValueError(f"{image['file_name']} has no size")
    boxes = np.array([annotation["bbox"] for annotation in annotations], float).reshape(len(annotations), 4)
    top_left = boxes[:, :2]
    bottom_right = top_left + boxes[:, 2:]
    classes = np.array([annotation["category_id"] for annotation in annotations], np.int64)
    return Boxes(np.hstack([top_left / size, bottom_right / size]), classes, categories)
