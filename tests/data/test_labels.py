import json
import warnings
from pathlib import Path

import numpy as np
import pytest

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import batches
from tests.data.reading import ROWS, TEXT, X, floats, labels, read, samples

pytestmark = pytest.mark.filterwarnings("error::calibrant.errors.CalibrantWarning")
IMAGE = [floats("x", "N", 3, 4, 4)]
SCALED = {"mean": [0.5], "std": [0.5]}
SIX = [5, 4, 3, 2, 1, 0]


@pytest.fixture
def photos(write):
    for name in ("cat/1.png", "cat/deep/Über.png", "dog/2.png"):
        write(f"photos/{name}", np.zeros((10, 20, 3), np.uint8))
    return "photos"


@pytest.mark.parametrize(
    "source",
    [
        [(ROWS, np.array(SIX))],
        [({"x": ROWS}, SIX)],
        [{"x": ROWS, "Labels": SIX, "id": np.zeros(6)}],
        list(zip(ROWS, SIX, strict=True)),
        {"x": ROWS.reshape(2, 3, 4), "y": np.reshape(SIX, (2, 3))},
        {"arr_0": ROWS, "arr_1": SIX},
    ],
)
def test_labels_that_batches_carry(source):
    found = samples(source, batch_size=4)
    assert [sample.label for sample in found] == SIX
    assert all(type(sample.label) is int for sample in found)


@pytest.mark.parametrize(
    ("source", "specs"),
    [
        ([{"x": ROWS, "y": ROWS}], [*X, floats("y", "N", 4)]),
        ([(ROWS, SIX[:5])], X),
        ([(ROWS, SIX, SIX)], X),
        ([{"x": ROWS, "labels": [[1], [1, 2]] * 3}], X),
    ],
    ids=["an input", "too few", "two candidates", "ragged"],
)
def test_what_may_not_be_labels_is_left(source, specs):
    assert labels(source, specs) == [None] * 6


def test_a_key_of_array_files_gives_texts_with_the_classes_of_all_files(write):
    Path("set").mkdir()
    np.savez("set/1.npz", x=ROWS[:2], kind=["owl", "cat"])
    np.savez("set/2.npz", x=ROWS[:1], kind=["bee"])
    first = samples("set", labels="kind", max_batches=1)[0]
    assert first.name == f"{Path('set/1.npz')}, row 0"
    assert (first.label, first.classes) == ("owl", ("bee", "cat", "owl"))


def test_labels_that_are_arrays():
    np.testing.assert_array_equal(labels([(ROWS, ROWS * 2)], batch_size=4), ROWS * 2)


@pytest.mark.parametrize(
    ("cells", "expected", "classes"),
    [
        (["1", "0", ""], [1, 0, None], ()),
        (["2.5", "1e1", "#DIV/0!"], [2.5, 10.0, None], ()),
        (["pos", " none", "1"], ["pos", "none", "1"], ("1", "none", "pos")),
    ],
)
def test_a_column_of_a_text_table(write, cells, expected, classes):
    write("t.tsv", "text\tgrade\n" + "".join(f"a\t{cell}\n" for cell in cells))
    found = samples("t.tsv", TEXT, labels="Grade", batch_size=2)
    assert [sample.label for sample in found] == expected
    assert found[0].classes == classes


def test_a_label_column_is_used_unasked_and_stays_with_its_text(write):
    write("t.jsonl", '{"text": " ", "label": 0}\n{"text": "a", "label": 1}\n')
    (sample,) = samples("t.jsonl", TEXT)
    assert (sample.text, sample.label) == ("a", 1)


def test_a_faulty_row_is_named_although_nobody_asked_for_its_label(write):
    write("t.csv", "text,label\na,pos\nb,neg,surplus\n")
    with pytest.raises(CalibrantError, match="line 3"):
        read("t.csv", TEXT)


def test_numbers_that_are_not_plain_get_a_warning(write):
    with pytest.warns(CalibrantWarning, match="'1,5' is no plain one"):
        read(write("t.csv", "text;label\na;1,5\nb;2\n"), TEXT)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.npy", np.array(SIX)),
        ("l.txt", "5\n4\n3\n2\n1\n0\n\n"),
        ("l.json", json.dumps(SIX)),
        ("l.csv", "id,label\n" + "".join(f"{row},{label}\n" for row, label in enumerate(SIX))),
    ],
)
def test_a_file_with_one_label_a_sample(write, name, content):
    assert labels(write("1.npy", ROWS), labels=write(name, content), batch_size=4) == SIX


def test_labels_in_order_reach_a_shard_and_leave_the_records_alone():
    (batch,) = batches(Data(ROWS, labels=SIX, batch_size=2), X, wanted=lambda position: position == 1)
    assert [sample.label for sample in batch.samples] == [3, 2]
    assert batch.record == read(ROWS, batch_size=2)[1].record


@pytest.mark.parametrize("count", [5, 7])
def test_the_wrong_number_of_labels_is_refused(count):
    with pytest.raises(CalibrantError, match=f"{count} labels"):
        read(iter(ROWS), labels=range(count))
    with pytest.raises(CalibrantError, match=f"{count} labels"):
        read(ROWS, labels=range(count), batch_size=1, max_batches=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.tsv", "file\tlabel\n2.png\t9\n1.png\t7\nÜber.png\t8\nabsent.png\t0\n"),
        ("l.csv", "Class;Photo;Author\n9;dog\\2.PNG;me\n7;/old/cat/1.png;me\n8;U\u0308ber.png;me\n"),
        ("l.csv", "2.png,9\n1.png,7\nÜber.png,8\n"),
        ("l.csv", "id,breed\n2,9\n1,7\nÜber,8\n"),
        ("l.txt", "2.png 9\n1.png 7\nÜber.png 8\n"),
        ("l.json", '{"2.png": 9, "1.png": 7, "Über.png": 8}'),
        ("l.jsonl", "".join(f'{{"file_name": "{n}.png", "label": {v}}}\n' for n, v in [(2, 9), (1, 7), ("Über", 8)])),
    ],
)
def test_labels_by_file_name(photos, write, name, content):
    assert labels(photos, IMAGE, labels=write(f"photos/{name}", content), **SCALED) == [7, 8, 9]


def test_a_file_without_a_label_is_named_and_does_not_borrow_its_namesakes(photos, write):
    write("photos/dog/1.png", np.zeros((4, 4, 3), np.uint8))
    with pytest.warns(CalibrantWarning, match=r"1 of 4 files.*dog.1\.png"):
        found = labels(photos, IMAGE, labels={"cat/1.png": 7, "Über.png": 8, "2.png": 9}, **SCALED)
    assert found == [7, 8, None, 9]
    with pytest.raises(CalibrantError, match=r"'1\.png' in labels= fits both"):
        read(photos, IMAGE, labels={"1.png": 7}, **SCALED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\nx.png,1\n", r"'x\.png', and they are '1\.png'"),
        ("file,label\n1.png,1\n1.png,2\n", "two labels"),
        ("file,label\na/1.png,1\nb/1.png,2\n", "Name each file once"),
        ("file,a,b\n1.png,1,2\n", "plainly the label"),
        ("file,label\n1.png,\n", "None of the data's files"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(photos, write, content, message):
    with pytest.raises(CalibrantError, match=message):
        read(photos, IMAGE, labels=write("l.csv", content), **SCALED)


@pytest.mark.parametrize("given", ["folders", "photos", Path("photos")])
def test_class_folders(photos, given):
    Path("photos/bird").mkdir()
    found = samples(photos, IMAGE, labels=given, **SCALED)
    assert [sample.label for sample in found] == ["cat", "cat", "dog"]
    assert found[0].classes == ("bird", "cat", "dog")


def test_class_folders_of_texts(write):
    write("reviews/neg/0.txt", "a\nb")
    write("reviews/pos/0.txt", "a")
    assert labels("reviews", TEXT, labels="folders") == ["neg", "neg", "pos"]


def test_coco_gives_boxes_as_shares_of_the_image(photos, write):
    names = ["1.png", "Über.png", "2.png"]
    coco = {
        "images": [{"id": id, "file_name": name, "width": 20, "height": 10} for id, name in enumerate(names)],
        "annotations": [
            {"image_id": 2, "category_id": 18, "bbox": [5, 1, 10, 8]},
            {"image_id": 2, "category_id": 1, "bbox": [0, 0, 20, 10], "iscrowd": 1},
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
    }
    empty, _, dog = labels(photos, IMAGE, labels=write("coco.json", json.dumps(coco)), **SCALED)
    assert empty.corners.shape == (0, 4)
    assert dog.corners.tolist() == [[0.25, 0.1, 0.75, 0.9]]
    assert dog.categories[dog.classes[0]] == "dog"
    del coco["images"][0]["width"]
    with pytest.raises(CalibrantError, match=r"coco\.json is not a COCO file.*width"):
        read(photos, IMAGE, labels=write("coco.json", json.dumps(coco)), **SCALED)


@pytest.mark.parametrize(
    ("source", "specs", "given", "message"),
    [
        ([{"x": ROWS, "kind": SIX}], X, "knid", "'knid' is neither a file.*'kind'"),
        ([{"x": ROWS, "kind": SIX[:2]}], X, "kind", "6 samples, but 'kind'"),
        (ROWS, X, "absent.tsv", "does not exist"),
        (ROWS, X, "folders", "need a folder"),
        (ROWS, X, {"a.png": 1}, "not in files"),
        (ROWS, X, 3, "not int"),
        (["a b"], TEXT[:1], [1], "windows"),
    ],
)
def test_labels_that_were_asked_for_are_never_dropped(source, specs, given, message):
    with pytest.raises(CalibrantError, match=message):
        read(source, specs, labels=given)


def test_the_labels_of_real_photos(shared):
    folder = shared / "data" / "photos"
    table = dict(line.split("\t") for line in (folder / "labels.tsv").read_text().splitlines())
    found = samples(folder, IMAGE, labels=folder / "labels.tsv", max_batches=2, **SCALED)
    assert [sample.label for sample in found] == [int(table[sample.image.name]) for sample in found]
    assert len(found) == 8


def test_a_point_that_may_separate_thousands_is_refused(write):
    with pytest.raises(CalibrantError, match=r"'1\.200' may be decimal.*1200.*1\.2000"):
        labels(write("t.csv", "text;label\na;950\nb;1.200\n"), TEXT)
    with warnings.catch_warnings(action="error"):
        assert labels(write("t.csv", "text;label\na;0.950\nb;1.200\n"), TEXT) == [0.95, 1.2]
