"""Photos with texts, for a model that embeds both, such as CLIP. Each sample is one photo and one text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from calibrant.data import images, records
from calibrant.data.decoder import cache_names
from calibrant.data.drawing import draw
from calibrant.data.item import Item
from calibrant.data.label_values import find_key
from calibrant.data.lines import read_lines
from calibrant.data.options import Data
from calibrant.data.prefixes import MATCHING
from calibrant.data.records import Record
from calibrant.data.spec import InputSpec
from calibrant.data.tokenizer import Tokenizer
from calibrant.data.tokens import TokenInputs, padded_tokens
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.support.files import existing_file, read_json

_IMAGE_KEYS = ("file_name", "filename", "filepath", "file", "image", "image_path", "image_name", "path")
_TEXT_KEYS = ("caption", "captions", "text", "title", "description", "sentence", "prompt")
_FORMS = "a .txt beside each photo, a table with the columns file_name and caption, or a file with one text a line"


def is_for(specs: Sequence[InputSpec]) -> bool:
    """Whether the model takes photos and texts side by side."""
    return {"input_ids", "pixel_values"} <= {spec.name for spec in specs} and not cache_names(specs)


def names_images(files: Sequence[Path]) -> bool:
    """Whether these are images, or begin with a table that names some."""
    if any(map(_is_image, files)):
        return True
    if not files or files[0].suffix.lower() not in (*records.SUFFIXES, ".txt"):
        return False
    first = next(_records(files[0]), None)
    return first is not None and _image_name(first) is not None


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    if data.labels is not None:
        raise CalibrantError("A photo's own text is its label, for a model that embeds both. Leave out --labels.")
    if data.tokenizer is None and data.model_folder is None:
        raise CalibrantError(f"The texts in {data} need a tokenizer. Give --tokenizer.")
    tokenizer = Tokenizer(data.model_folder if data.tokenizer is None else data.tokenizer)
    inputs = TokenInputs.of(specs, data)
    texts, are_captions = _text_of_each_photo(files, data)
    for item in images.read_files(list(texts), data, specs):
        assert isinstance(item.arrays, Mapping)
        label = MATCHING if are_captions else None
        samples = [replace(each, text=texts[each.image], label=label) for each in item.samples if each.image]
        tokens = padded_tokens(samples, tokenizer, data, inputs)
        yield Item(item.origin, {**item.arrays, **tokens}, samples, is_labelled=True)


def _text_of_each_photo(files: Sequence[Path], data: Data) -> tuple[dict[Path, str], bool]:
    """A text for each photo, and whether the texts are captions. Without captions, the others are dealt out."""
    photos = [file for file in files if _is_image(file)]
    captions, loose = _read_texts([file for file in files if not _is_image(file)], photos, data.text_column)
    if captions:
        if bare := [photo.name for photo in photos if photo not in captions]:
            warn(f"Passed over in {data}, as photos without a caption: {some_names(bare, 3)}.")
        return captions, True
    if not loose or not photos:
        raise CalibrantError(
            f"This model reads photos and texts, and {data} has no texts for its photos. Add {_FORMS}."
        )
    return dict(zip(photos, cycle(draw(loose, len(photos))), strict=False)), False


def _read_texts(files: Sequence[Path], photos: Sequence[Path], column: str | None) -> tuple[dict[Path, str], list[str]]:
    """The captions by photo, and the other texts. Of a photo's captions the first is taken, so none is seen twice."""
    by_stem = {photo.with_suffix(""): photo for photo in photos}
    by_name = {photo.name: photo for photo in photos}
    captions: dict[Path, str] = {}
    loose = []
    for file in files:
        beside = by_stem.get(file.with_suffix(""))
        for record in _records(file):
            if not (text := _text(record, column)):
                continue
            name = _image_name(record)
            if beside:
                captions.setdefault(beside, text)
            elif name is None:
                loose.append(text)
            else:
                named = file.parent / name
                captions.setdefault(named if named.is_file() else by_name.get(name) or existing_file(named), text)
    return captions, loose


def _records(file: Path) -> Iterator[Record]:
    if file.suffix.lower() not in records.SUFFIXES:
        header = next(read_lines(file), "").replace("\t", ",").split(",")
        if len(header) > 1 and find_key(header, _IMAGE_KEYS) is not None:  # as Flickr8k's captions.txt
            return records.table_rows(file, is_header=lambda cells: True)
        return (Record(f"{file}, line {number}", line, file) for number, line in enumerate(read_lines(file), 1))
    if not records.is_json_document(file):
        return records.read_records(file, is_header=lambda cells: True)
    document = read_json(file, records.MAX_JSON_BYTES)
    return records.records_in_document(_coco_captions(document, file) or document, file)


def _coco_captions(document: Any, file: Path) -> list[dict[str, Any]]:
    """Empty for any other document."""
    if not (isinstance(document, dict) and {"images", "annotations"} <= document.keys()):
        return []
    try:
        names = {image["id"]: image["file_name"] for image in document["images"]}
        return [{"file_name": names[each["image_id"]], "caption": each["caption"]} for each in document["annotations"]]
    except (LookupError, TypeError) as error:
        raise CalibrantError(f"{file} is not a file of COCO's captions. Move it away, and give {_FORMS}.") from error


def _image_name(record: Record) -> str | None:
    key = find_key(record.value, _IMAGE_KEYS) if isinstance(record.value, Mapping) else None
    if key is None:
        return None
    if not isinstance(record.value[key], str) or not _is_image(Path(record.value[key].strip())):
        raise CalibrantError(f"{record.origin} has no image file's name under {key!r}. Save the photos as files.")
    return record.value[key].strip()


def _text(record: Record, column: str | None) -> str:
    value = record.value
    if isinstance(value, Mapping):
        key = find_key(value, [column] if column else _TEXT_KEYS)
        if key is None:
            raise CalibrantError(
                f"{record.origin} has no caption. Give --text-column, one of: {some_names(list(value))}."
            )
        value = value[key]
    if isinstance(value, list):
        value = next(iter(value), None)
    if not isinstance(value, str | None):
        raise CalibrantError(
            f"{record.origin} holds {type(value).__name__}, not text. Name the key with --text-column."
        )
    return (value or "").strip()


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES
