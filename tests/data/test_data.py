import json

import h5py
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import InputSpec, batches
from tests.support import feeds, mlp, normal

X = [InputSpec("x", np.dtype("f"), ("N", 4))]
TEXT = [InputSpec(name, np.dtype("i8"), ("N", "T")) for name in ("input_ids", "attention_mask")]
ROWS = normal(6, 4)


def read(source, specs=X, **options):
    return [batch.feed for batch in batches(Data(source, **options), specs)]


def values(source, specs=X, **options):
    return [feed[specs[0].name].tolist() for feed in read(source, specs, **options)]


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        [ROWS],
        [(ROWS, np.arange(6))],
        [{"x": ROWS.astype(float), "label": "a"}],
        {"x": ROWS},
        [{"renamed": ROWS}],
        [ROWS.tolist()],
    ],
)
def test_iterables(source):
    assert values(source) == [ROWS.tolist()]


def test_files(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROWS))
    np.savez_compressed(tmp_path / "b.NPZ.npz", x=ROWS, y=np.arange(6))
    save_file({"x": ROWS}, tmp_path / "c.safetensors")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["x"] = ROWS
    (tmp_path / "e.jsonl").write_text("".join(json.dumps({"x": row}) + "\n" for row in ROWS.tolist()))
    for file in tmp_path.iterdir():
        assert values(file, batch_size=4) == [ROWS[:4].tolist(), ROWS[4:].tolist()], file


def test_a_folder_is_in_natural_order_and_strays_are_skipped(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"batch_{number}.npy", np.full((1, 4), number))
    for stray in (".DS_Store", "._batch_1.npy", "README.txt"):
        (tmp_path / stray).write_text("not data")
    assert [batch[0][0] for batch in values(tmp_path)] == [1, 2, 10]


def test_batches_are_kept_stacked_or_filled_with_real_rows():
    assert values(ROWS.reshape(2, 3, 4)) == ROWS.reshape(2, 3, 4).tolist()
    assert values(list(ROWS)) == ROWS[:, None].tolist()
    with pytest.warns(CalibrantWarning, match="repeated"):
        assert values(ROWS, [InputSpec("x", np.dtype("f"), (4, 4))]) == [ROWS[:4].tolist(), ROWS[[4, 5, 4, 5]].tolist()]


def test_data_streams_even_from_a_reused_buffer():
    fetched, buffer = [], np.empty((1, 4), "f")

    def endless():
        while True:
            buffer[:] = len(fetched)
            fetched.append(1)
            yield buffer

    assert [batch[0][0] for batch in values(endless(), max_batches=3)] == [0, 1, 2]
    assert len(fetched) == 3


def test_integers_are_converted_only_if_nothing_is_lost():
    spec = [InputSpec("ids", np.dtype("i8"), ("N",))]
    assert read([np.array([1, 2], "i4")], spec)[0]["ids"].dtype == np.int64
    with pytest.raises(CalibrantError, match="cannot represent"):
        read([np.array([1.5])], spec)


def test_images(tmp_path):
    upright = np.zeros((8, 8, 3), np.uint8)
    upright[:4] = 255, 102, 0
    turn = Image.Exif()
    turn[0x0112] = 6
    Image.fromarray(upright).save(tmp_path / "1.PNG")
    Image.fromarray(np.rot90(upright)).save(tmp_path / "2.png", exif=turn)
    Image.fromarray(upright).convert("RGBA").save(tmp_path / "3.png")
    Image.new("L", (40, 24), 51).save(tmp_path / "4.JPG")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    expected = (np.array([upright] * 3 + [np.full_like(upright, 51)]) / 255 - 0.5) / 0.25
    last = read(tmp_path, [InputSpec("x", np.dtype("f"), ("N", 8, 8, 3))], mean=[0.5], std=[0.25])
    np.testing.assert_allclose(last[0]["x"], expected, atol=1e-6)
    (tmp_path / "preprocessor_config.json").write_text(
        '\ufeff{"size": 8, "image_mean": [0.5, 0.5, 0.5], "image_std": 0.25}'
    )
    first = read(tmp_path, [InputSpec("x", np.dtype("f"), ("N", 3, "H", "W"))])
    np.testing.assert_allclose(first[0]["x"], expected.transpose(0, 3, 1, 2), atol=1e-6)
    (tmp_path / "5.jpg").write_bytes((tmp_path / "4.JPG").read_bytes()[:200])
    with pytest.raises(CalibrantError, match=r"5\.jpg"):
        read(tmp_path, [InputSpec("x", np.dtype("f"), ("N", 3, 8, 8))])


@pytest.fixture
def tokenizer():
    made = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, ",": 3, "é": 4}, "?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.txt", "a, b\n\né\n"),
        ("t.csv", 'id,text\n1,"a, b"\n\n2,é'),
        ("t.CSV", "ID;Text\n1;a, b\n;\n2;é\n"),
        ("t.csv", '# LoadedModel: a survey\nid,text\n1,"a, b"\n2,é'),
        ("t.tsv", "sentence\tlabel\na, b\t1\né\t0\n"),
        ("t.jsonl", '{"text": "a, b"}\n\n{"Text": "é"}\n'),
    ],
)
def test_text(tmp_path, tokenizer, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    (feed,) = read(tmp_path / name, TEXT, tokenizer=tokenizer)
    assert (feed["input_ids"].tolist(), feed["attention_mask"].tolist()) == (
        [[1, 3, 2], [4, 0, 0]],
        [[1, 1, 1], [1, 0, 0]],
    )


def test_a_decoder_gets_windows_positions_and_an_empty_cache(tokenizer):
    specs = [
        *TEXT,
        InputSpec("position_ids", np.dtype("i8"), ("N", "T")),
        InputSpec("past_key_values.0.key", np.dtype("f"), ("N", 3, "P", 8)),
    ]
    first, second = read(["a b a", "b b a a"], specs, tokenizer=tokenizer, max_length=3)
    assert (first["input_ids"].tolist(), second["input_ids"].tolist()) == ([[1, 2, 1]], [[2, 2, 1]])
    assert (first["position_ids"].tolist(), first["past_key_values.0.key"].shape) == ([[0, 1, 2]], (1, 3, 0, 8))


def test_a_title_is_not_taken_for_the_header(tmp_path, tokenizer):
    (tmp_path / "t.csv").write_text("Reviews\nid,text\n1,a\n")
    assert values(tmp_path / "t.csv", TEXT, tokenizer=tokenizer) == [[[1]]]


def test_an_unclear_text_column_lists_the_choices(tmp_path, tokenizer):
    (tmp_path / "t.csv").write_text("left,right\na,b\n")
    with pytest.raises(CalibrantError, match="--text-column, one of: left, right"):
        read(tmp_path / "t.csv", TEXT, tokenizer=tokenizer)
    assert values(tmp_path / "t.csv", TEXT, tokenizer=tokenizer, text_column="Right") == [[[2]]]


@pytest.mark.parametrize("position", [3, 7])
def test_an_outlier_batch_is_named_even_if_held_out(position):
    data = feeds(16, 32)
    data[position]["x"][0, 0] = 1e4
    with pytest.warns(CalibrantWarning, match=f"batch {position} is an outlier: input 'x'"):
        calibrant.quantize(mlp(), data)


@pytest.mark.parametrize("job", [calibrant.quantize, calibrant.calibrate])
@pytest.mark.parametrize(
    ("data", "message"), [([np.zeros((40, 32))], "all zeros"), ([normal(3, 32)], "Too few samples")]
)
def test_poor_data_gets_a_warning(job, data, message):
    with pytest.warns(CalibrantWarning, match=message):
        job(mlp(), data)
