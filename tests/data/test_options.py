from dataclasses import fields
from pathlib import Path

import pytest

from calibrant import Data
from calibrant.cli.options import Reading
from calibrant.data import batches, with_absolute_paths
from tests.data.reading import TEXT, tokenizer


@pytest.mark.parametrize("field", [field.name for field in fields(Data)])
def test_help_explains_every_argument(field):
    assert f"  {field}: " in Data.__doc__


def test_the_flags_become_the_options():
    flags = Reading(labels="kind", mean="0.5, 1", image_size="480x640", bgr=True)
    assert flags.data(Path("a")) == Data(Path("a"), labels="kind", mean=[0.5, 1], image_size=[480, 640], bgr=True)
    assert flags.data(Path("a"), labelled=False).labels is None


def test_absolute_paths_are_read_from_another_folder(write, monkeypatch):
    write("elsewhere/config.json", "{}")
    data = Data(write("t.txt", "a"), tokenizer=write("words", tokenizer().to_str()), labels=write("l.txt", "7"))
    moved = with_absolute_paths(data)
    assert with_absolute_paths(Data("a", preprocessor="elsewhere")).preprocessor == Path("elsewhere").absolute()
    monkeypatch.chdir("elsewhere")
    assert next(batches(moved, TEXT)).samples[0].label == 7


@pytest.mark.parametrize("labels", ["folders", "grade"])
def test_names_are_not_taken_for_paths(write, labels):
    write("grade/notes.txt", "")
    moved = with_absolute_paths(Data("t.txt", tokenizer="owner/model", labels=labels))
    assert (moved.tokenizer, moved.labels) == ("owner/model", labels)
