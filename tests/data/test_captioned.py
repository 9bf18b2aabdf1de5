import json

import pytest

from calibrant import CalibrantError, CalibrantWarning
from tests.data.reading import TEXT, floats, read, samples
from tests.hub.folders import make, save_photos

BOTH = [*TEXT, floats("pixel_values", "M", 3, 32, 32)]
PIXELS = {"mean": [0.5], "std": [0.5]}
CAPTIONS = {"0.png": "a", "1.png": "b a"}
COCO = {
    "images": [{"id": 7, "file_name": "0.png"}, {"id": 8, "file_name": "1.png"}],
    "annotations": [
        {"image_id": 7, "caption": "a"},
        {"image_id": 8, "caption": "b a"},
        {"image_id": 7, "caption": "b"},
    ],
}


@pytest.fixture
def photos(tmp_path):
    save_photos(tmp_path, 2)
    return tmp_path


def pairs(source):
    return {sample.image.name: sample.text for sample in samples(source, BOTH, **PIXELS)}


@pytest.mark.parametrize(
    "files",
    [
        {"0.txt": "a\n", "1.txt": "\ufeffb a\r\nb\r\n", "README.txt": "no caption"},
        {"metadata.csv": "file_name,text\n0.png,a\n1.png,b a\n"},
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"image": name, "caption": [text]}) for name, text in CAPTIONS.items()
            )
        },
        {"captions.txt": "image,caption\n0.png,a\n0.png,b\n1.png,b a\n"},
        {"annotations/captions_val.json": COCO},
    ],
    ids=lambda files: next(iter(files)),
)
def test_each_photo_gets_its_first_caption(photos, files):
    assert pairs(make(photos, files)) == CAPTIONS
    (batch,) = read(photos, BOTH, **PIXELS)
    assert (batch.feed["input_ids"].tolist(), batch.feed["pixel_values"].shape) == ([[1, 0], [2, 1]], (2, 3, 32, 32))


def test_a_table_can_be_given_itself(photos):
    assert pairs(make(photos, {"a.tsv": "path\tcaption\n0.png\ta\n1.png\tb a\n"}) / "a.tsv") == CAPTIONS


def test_texts_of_no_photo_are_no_labels(photos):
    found = samples(make(photos, {"prompts.txt": "b\n"}), BOTH, **PIXELS)
    assert [(sample.text, sample.label) for sample in found] == [("b", None)] * 2


def test_a_model_without_a_mask_is_padded_in_full(photos):
    (batch,) = read(make(photos, {"prompts.txt": "b\n"}), [BOTH[0], BOTH[2]], max_length=3, **PIXELS)
    assert batch.feed["input_ids"].tolist() == [[2, 0, 0]] * 2


def test_what_is_missing_is_named(photos):
    with pytest.raises(CalibrantError, match="no texts for its photos"):
        pairs(photos)
    with pytest.warns(CalibrantWarning, match="without a caption.*1.png"):
        pairs(make(photos, {"0.txt": "a"}))
    with pytest.raises(CalibrantError, match=r"9\.png does not exist"):
        pairs(make(photos, {"metadata.csv": "file_name,text\n9.png,a\n"}))
