import json
from pathlib import Path

import numpy as np
import pytest

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import describe_reading
from tests.data.reading import ROWS, X, floats, read, samples, texts, values

pytestmark = pytest.mark.filterwarnings("error::calibrant.errors.CalibrantWarning")
PIXELS = np.full((4, 4, 3), 99, np.uint8)


def files_read(folder, **options):
    if next(Path(folder).rglob("*.png"), None):
        found = samples(folder, [floats("x", "N", 3, 4, 4)], mean=[0.5], std=[0.5], **options)
    else:
        found = samples(folder, **options)
    return [(sample.file or sample.image).relative_to(folder).as_posix() for sample in found]


def fill(write, names):
    for name in names:
        write(f"set/{name}", PIXELS if name.endswith(".png") else ROWS[:1])


def test_a_folder_is_in_natural_order_and_strays_are_skipped(write):
    for number in (10, 2, 1):
        write(f"set/batch_{number}.npy", np.full((1, 4), number))
    for stray in (".DS_Store", "._batch_1.npy", "README.txt", "__MACOSX/batch_1.npy"):
        write(f"set/{stray}", "not data")
    assert [batch[0][0] for batch in values("set")] == [1, 2, 10]


@pytest.mark.parametrize(
    ("inputs", "answers"),
    [
        (["X.npy"], ["y.npy"]),
        (["x_test.npy", "x_train.npy"], ["y_test.npy", "y_train.npy"]),
        (["embeddings.npy"], ["trainLabels.npy"]),
        (["inputs/0.npy", "inputs/1.npy"], ["targets/0.npy", "targets/1.npy"]),
        (["images/a.png"], ["masks/a.png"]),
        (["cat_1.png"], ["cat_1_mask.png"]),
        (["JPEGImages/7.png"], ["SegmentationClass/7.png"]),
    ],
)
def test_answers_beside_inputs_are_passed_over_with_a_warning(write, inputs, answers):
    fill(write, inputs + answers)
    with pytest.warns(CalibrantWarning, match=answers[0]):
        assert files_read("set") == inputs


@pytest.mark.parametrize(
    "names", [["cat.png", "gas_mask.png"], ["with_mask/1.png", "without_mask/1.png"], ["y.npy"], ["a/1.png", "b/1.png"]]
)
def test_a_word_alone_does_not_make_a_file_an_answer(write, names):
    fill(write, names)
    assert files_read("set") == names


def test_a_class_may_be_called_mask(write):
    fill(write, ["bare/1.png", "mask/1.png"])
    assert files_read("set", labels="folders") == ["bare/1.png", "mask/1.png"]


def test_linked_subfolders_are_read_once(write):
    fill(write, ["dogs/1.npy"])
    write("store/2.npy", ROWS[:1])
    for name, target in {"cats": "store", "hounds": "set/dogs", "kittens": "store", "up": "."}.items():
        Path("set", name).symlink_to(Path(target).absolute())
    assert files_read("set") == ["cats/2.npy", "dogs/1.npy"]


def test_what_looks_like_data_and_is_not_read_gets_a_warning(write):
    fill(write, ["1.png", "2.png", "3.npy"])
    write("set/4.heic", "")
    Path("set/5.png").symlink_to("absent.png")
    with pytest.warns(CalibrantWarning) as caught:
        assert files_read("set") == ["1.png", "2.png"]
    for name, warning in zip(["3.npy", "4.heic", "5.png"], caught, strict=True):
        assert name in str(warning.message)


def test_a_folder_with_nothing_readable_says_what_it_holds(write):
    write("set/1.m4a", "")
    with pytest.raises(CalibrantError, match=r"1\.m4a"):
        read("set")


@pytest.mark.parametrize(("name", "content"), [("train.csv", "text\na\n"), ("a.txt", "a"), ("train.json", '["a"]')])
def test_notes_beside_texts_are_not_texts(write, name, content):
    write(f"set/{name}", content)
    for note in ("LICENSE.txt", "ReadMe-first.txt", "vocab.txt", "tokenizer_config.json", "dataset_info.json"):
        write(f"set/{note}", json.dumps(["b"] * 10))
    assert texts("set") == ["a"]


def test_mixed_text_formats_get_a_warning(write):
    write("set/a.csv", "text\na a a\n")
    write("set/b.txt", "b")
    write("set/c.json", '["é"]')
    with pytest.warns(CalibrantWarning, match=r"each line of 'set.b\.txt'"), pytest.warns(match=r"c\.json"):
        assert texts("set") == ["a a a", "b"]


def test_the_summary_says_what_was_read_and_passed_over(write):
    fill(write, ["1.npy", "2.npy", "answers.npy", "y.npy"])
    write("set/README.md", "")
    summary = describe_reading(Data("set", labels="set/answers.npy"), X)
    assert str(summary) == (
        "2 array files in set; passed over as the labels: 'answers.npy'; passed over as not data: 'README.md'; "
        "passed over as labels, masks or targets by their names: 'y.npy'"
    )
    assert describe_reading(Data(ROWS), X) is None
