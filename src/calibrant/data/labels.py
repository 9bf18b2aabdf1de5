"""Labels that come from outside the data: in the order of its samples, by file name, or from class folders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.data.file_names import match_names
from calibrant.data.folders import is_hidden
from calibrant.data.item import as_lazy
from calibrant.data.label_files import read_labels
from calibrant.data.label_values import class_names, plain_label
from calibrant.data.options import CLASS_FOLDERS, Data, LabelSource, label_source
from calibrant.data.sample import Sample
from calibrant.data.sources import listing_of
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, some_names, warn

_MOST_WORDS_IN_A_CLASS = 5  # more would take a sentence that several speakers read for a class


@dataclass(frozen=True)
class LabelsInOrder:
    """One label for each sample, in the order in which they are read."""

    labels: Sequence[Any]
    classes: tuple[str, ...]
    origin: str

    def attach(self, sample: Sample, index: int) -> Sample:
        if index >= len(self.labels):
            raise CalibrantError(
                f"There are only {len(self.labels)} labels in {self.origin}, and none for {sample.name}. "
                "Give one label for each sample."
            )
        return replace(sample, label=self.labels[index], classes=self.classes)

    def check_count(self, sample_count: int) -> None:
        if sample_count != len(self.labels):
            raise CalibrantError(
                f"There are {len(self.labels)} labels in {self.origin}, but the data has {sample_count} samples. "
                "Give one label for each sample, or a table with the data's file names."
            )


@dataclass(frozen=True)
class LabelsByFile:
    """One label for each data file, which all samples in that file share."""

    labels: Mapping[Path | None, Any]
    classes: tuple[str, ...]

    def attach(self, sample: Sample, index: int) -> Sample:
        label = self.labels.get(sample.file or sample.image)
        if sample.is_excerpt and self._is_transcript(label):
            warn(
                "A transcript covers a whole recording, so those that are cut into windows are measured without "
                "theirs. Give shorter files to have them count."
            )
            label = None
        return replace(sample, label=label, classes=self.classes)

    def _is_transcript(self, label: Any) -> bool:
        """A class, such as "dog bark", holds for every window. It is short, and shared among files."""
        if not isinstance(label, str):
            return False
        return self._files_by_text[label] == 1 or len(label.split()) > _MOST_WORDS_IN_A_CLASS

    @cached_property
    def _files_by_text(self) -> Counter[str]:
        return Counter(label for label in self.labels.values() if isinstance(label, str))


def open_labels(data: Data, specs: Sequence[InputSpec]) -> LabelsInOrder | LabelsByFile | None:
    """The labels that `data.labels` gives, or None where they are in the data itself."""
    source = label_source(data)
    if source in (LabelSource.CARRIED, LabelSource.COLUMN):
        return None
    listing = listing_of(data, specs)
    files = listing.files if listing else ()
    if source is LabelSource.FOLDERS:
        return _from_folders(data, files)
    if source is LabelSource.FILE:
        origin = str(data.labels)
        values = read_labels(Path(data.labels), files)
    else:
        origin = "labels="
        values = data.labels

    if isinstance(values, Mapping):
        by_name = {str(name): _plain(label, origin) for name, label in values.items()}
        return _by_file(by_name, class_names(by_name.values()), files, origin)
    labels = [_plain(label, origin) for label in values]
    return LabelsInOrder(labels, class_names(labels), origin)


def _plain(label: Any, origin: str) -> Any:
    if hasattr(label, "detach"):
        label = as_lazy(label, "label", origin).whole()
    return plain_label(label)


def _by_file(by_name: dict[str, Any], classes: tuple[str, ...], files: Sequence[Path], origin: str) -> LabelsByFile:
    if not files:
        raise CalibrantError(f"{origin} goes by file name, but the data is not in files. Give one label a sample.")
    matched = match_names(list(by_name), files, origin)
    if not matched:
        raise CalibrantError(
            f"No name in {origin} is one of the data's files: it has {some_names(list(by_name), 3)}, and they are "
            f"{some_names([file.name for file in files], 3)}. Check that they belong together."
        )
    return _checked({file: by_name[name] for file, name in matched.items()}, classes, files, origin)


def _from_folders(data: Data, files: Sequence[Path]) -> LabelsByFile:
    """As in torchvision's ImageFolder, each subfolder is a class, with all that lies beneath it."""
    if not (data.is_path and Path(data.source).is_dir()):
        raise CalibrantError("Labels from class folders need a folder as the data, with one subfolder for each class.")
    source = Path(data.source)
    root = source.resolve() if data.labels == CLASS_FOLDERS else Path(data.labels).resolve()
    above_source = source.resolve().relative_to(root)
    labels = {}
    for file in files:
        *folders, _ = (above_source / file.relative_to(source)).parts
        if folders:
            labels[file] = folders[0]
    classes = class_names(path.name for path in root.iterdir() if path.is_dir() and not is_hidden(path.name))
    if not labels or len(classes) < 2:
        raise CalibrantError(f"{root} has no class folders. Give the folder that has one subfolder for each class.")
    return _checked(labels, classes, files, "the class folders")


def _checked(labels: dict[Any, Any], classes: tuple[str, ...], files: Sequence[Path], origin: str) -> LabelsByFile:
    missed = [str(file) for file in files if labels.get(file) is None]
    if len(missed) == len(files):
        raise CalibrantError(f"None of the data's files has a label in {origin}. Fill them in.")
    if missed:
        warn(f"{len(missed)} of {len(files)} files have no label in {origin}: {some_names(missed, 5)}.")
    return LabelsByFile(labels, classes)
