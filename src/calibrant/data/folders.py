"""Chooses the files of a folder that are its data, and records why each of the others is passed over."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from calibrant.data import captioned
from calibrant.data.kinds import KIND_BY_SUFFIX, UNREAD_DATA_SUFFIXES, Kind
from calibrant.data.options import Data, LabelSource, label_source
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, some_names

# The names, without their endings, of the text files that accompany a data set or a model.
_NOTES = re.compile(
    r"(readme|licen[cs]es?|copying|copyright|notice|changelog|citation|authors|credits|requirements)([-_. ].*)?"
    r"|notes?|about|sources|terms|manifest|(md5|sha\d*|check)sums?|classes|class_?names|labels?|metadata|state"
    r"|vocab|merges|tokenizer|added_tokens|special_tokens_map|(.*_)?config|dataset_(infos?|dict|card)|dataset-metadata"
)
_ANSWER_WORDS = frozenset(
    {"y", "label", "labels", "target", "targets", "output", "outputs", "gt", "ground", "truth", "groundtruth"}
    | {"mask", "masks", "annotation", "annotations", "seg", "segmentation", "trimap", "trimaps", "depth"}
)
_INPUT_WORDS = frozenset({"x", "input", "inputs", "feature", "features", "data", "image", "images", "img"})
_SPLIT_WORDS = frozenset({"train", "test", "val", "valid", "validation", "dev", "calib", "calibration"})


class Reason(Enum):
    """Why a file is passed over. The value completes "passed over as ..."."""

    NOT_DATA = "not data"
    LABEL_FILE = "the labels"
    ANSWERS = "labels, masks or targets by their names"
    OTHER_KIND = "another kind of data than the rest"
    NO_READER = "a format that Calibrant does not read"
    UNREADABLE = "broken links or unreadable folders"
    LINKED_TWICE = "links to what is read already"

    @property
    def looks_like_data(self) -> bool:
        return self in (Reason.ANSWERS, Reason.OTHER_KIND, Reason.NO_READER, Reason.UNREADABLE)


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    passed_over: dict[Path, Reason]  # hidden files are not listed


def natural_order(path: Path) -> list[Any]:
    """A sort key that puts batch_2 before batch_10."""
    parts = re.split(r"(\d+)", path.as_posix().lower())
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def list_folder(folder: Path, data: Data, specs: Sequence[InputSpec]) -> Listing:
    """The folder's data files in natural order. They are all of one kind, so what lies beside them does no harm."""
    found, passed_over = _walk(folder)
    labels_from = label_source(data)
    label_file = Path(data.labels).resolve() if labels_from is LabelSource.FILE else None
    by_kind: dict[Kind, list[Path]] = defaultdict(list)
    for file in found:
        suffix = file.suffix.lower()
        if label_file and file.name == Path(data.labels).name and file.resolve() == label_file:
            passed_over[file] = Reason.LABEL_FILE
        elif suffix in KIND_BY_SUFFIX:
            by_kind[KIND_BY_SUFFIX[suffix]].append(file)
        else:
            passed_over[file] = Reason.NO_READER if suffix in UNREAD_DATA_SUFFIXES else Reason.NOT_DATA
    if not by_kind:
        unread = [file.name for file, reason in passed_over.items() if reason.looks_like_data]
        held = f", only {some_names(unread, 3)}, which cannot be read" if unread else ""
        raise CalibrantError(
            f"The folder {folder} holds no batches{held}. Put files in it, such as .npz, .npy, .jpg or .wav."
        )

    if captioned.is_for(specs) and Kind.IMAGES in by_kind:
        return _images_and_texts(by_kind, passed_over)
    kind = _main_kind(by_kind, data, specs)
    files = by_kind.pop(kind)
    for other_kind, others in by_kind.items():
        # Text beside other data is their labels, captions or notes.
        passed_over |= dict.fromkeys(others, Reason.NOT_DATA if other_kind is Kind.TEXT else Reason.OTHER_KIND)
    if kind is Kind.TEXT:
        passed_over |= _strays_among_texts(files)
    elif labels_from is not LabelSource.FOLDERS:  # a class may be called "mask"
        passed_over |= dict.fromkeys(_answers(files, folder, specs), Reason.ANSWERS)
    return Listing(tuple(file for file in files if file not in passed_over), passed_over)


def _images_and_texts(by_kind: dict[Kind, list[Path]], passed_over: dict[Path, Reason]) -> Listing:
    """For a model that reads both. Hugging Face's image folders keep their captions in a file named metadata."""
    images = by_kind.pop(Kind.IMAGES)
    captions = {image.with_suffix("") for image in images}
    texts = []
    for file in by_kind.pop(Kind.TEXT, []):
        is_note = _NOTES.fullmatch(file.stem.lower()) and file.stem.lower() not in ("metadata", "labels", "classes")
        if is_note and file.with_suffix("") not in captions:
            passed_over[file] = Reason.NOT_DATA
        else:
            texts.append(file)
    passed_over |= {file: Reason.OTHER_KIND for others in by_kind.values() for file in others}
    return Listing((*images, *texts), passed_over)


def _walk(folder: Path) -> tuple[list[Path], dict[Path, Reason]]:
    """All visible files, also in linked subfolders, and what could not be followed."""
    files = []
    passed_over = {}
    entered = [folder.resolve()]

    def note_unreadable(error: OSError) -> None:
        passed_over[Path(error.filename)] = Reason.UNREADABLE

    for parent, subfolders, names in os.walk(folder, onerror=note_unreadable, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        for link in [Path(parent, name) for name in subfolders if Path(parent, name).is_symlink()]:
            target = link.resolve()
            if any(target.is_relative_to(other) for other in entered) or entered[0].is_relative_to(target):
                subfolders.remove(link.name)
                passed_over[link] = Reason.LINKED_TWICE
            else:
                entered.append(target)
        for file in (Path(parent, name) for name in names if not is_hidden(name)):
            if file.is_file():
                files.append(file)
            else:
                passed_over[file] = Reason.UNREADABLE
    return sorted(files, key=natural_order), passed_over


def _main_kind(by_kind: dict[Kind, list[Path]], data: Data, specs: Sequence[InputSpec]) -> Kind:
    others = [kind for kind in by_kind if kind is not Kind.TEXT]
    # A model that hears may be given a tokenizer for its answers, and the text beside its clips is their transcripts.
    hears = Kind.AUDIO in by_kind and bool(specs) and specs[0].dtype.kind == "f"
    if not others or (data.tokenizer is not None and Kind.TEXT in by_kind and not hears):
        return Kind.TEXT
    if Kind.ARRAYS in others and Kind.AUDIO in others:
        others.remove(Kind.AUDIO)  # the arrays are then the features that were made from it
    return max(others, key=lambda kind: len(by_kind[kind]))


def _strays_among_texts(files: Sequence[Path]) -> dict[Path, Reason]:
    """Notes, and the lesser formats: JSON and Parquet beside other text tend to be its metadata or a copy of it."""
    notes = [file for file in files if _NOTES.fullmatch(file.stem.lower())]
    if len(notes) == len(files):
        notes = [file for file in notes if file.suffix.lower() == ".json"]
    strays = dict.fromkeys(notes, Reason.NOT_DATA)
    by_format = defaultdict(list)
    for file in files:
        if file not in strays:
            suffix = file.suffix.lower()
            by_format[suffix if suffix in (".json", ".parquet") else "lines"].append(file)
    for lesser in sorted(by_format.values(), key=_total_size)[:-1]:
        strays |= dict.fromkeys(lesser, Reason.OTHER_KIND)
    return strays


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _answers(files: Sequence[Path], folder: Path, specs: Sequence[InputSpec]) -> list[Path]:
    """The files that hold the answers to others, such as y.npy beside X.npy, or masks/7.png beside images/7.png.

    A word like "mask" in the path is not enough: the file must be the twin of one without it, or be named nothing else.
    """
    inputs = {spec.name for spec in specs}
    suspects = []
    subjects = set()
    for file in files:
        if file.stem not in inputs and _ANSWER_WORDS.intersection(_words(file.relative_to(folder).with_suffix(""))):
            suspects.append(file)
        else:
            subjects.add(_subject(file))
    if not subjects:
        return []
    return [file for file in suspects if _subject(file) in subjects or _SPLIT_WORDS.issuperset(_subject(file))]


def _subject(file: Path) -> tuple[str, ...]:
    """What a file's name has in common with its twin's: ("train", "7") for both X_train_7 and y_train_7."""
    return tuple(word for word in _words(file.stem) if word not in _ANSWER_WORDS and word not in _INPUT_WORDS)


def _words(name: Path | str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.findall(r"\d+|[^\W\d_]+", spaced.lower())
