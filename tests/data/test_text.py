import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from calibrant import CalibrantError, CalibrantWarning
from calibrant.data import lines
from tests.data.reading import PAIRS, TEXT, integers, read, samples, texts, token_inputs, tokenizer

pytestmark = pytest.mark.filterwarnings("error::calibrant.errors.CalibrantWarning")
RECORDS = [{"id": 1, "text": "a, b"}, {"id": 2, "text": "é"}]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "a, b\n\né\n"),
        ("t.csv", 'id,text\n1,"a, b"\n\n2,é'),
        ("t.csv", 'id, text\n1, "a, b"\n2, é'),
        ("t.CSV", "ID;Text\n1;a, b\n;\n2;é\n"),
        ("t.csv", "sep=!\nid!text\n1!a, b\n2!é\n"),
        ("t.csv", "text\na, b\né\n"),
        ("t.csv", '# Source: a survey\nid,text\n1,"a, b"\n2,é'),
        ("t.csv", 'Reviews,\n,\nid,text\n1,"a, b"\n2,é'),
        ("t.tsv", "sentence\tlabel\na, b\t1\né\t0\n"),
        ("t.tsv", 'sentence\tlabel\n"a, b"\t1\né\t0\n'),
        ("t.jsonl", '{"text": "a, b"}\n\n{"Text": "é"}\n'),
        ("t.jsonl", json.dumps(RECORDS, indent=1)),
        ("t.json", json.dumps(RECORDS, indent=1)),
        ("t.json", "\n".join(map(json.dumps, RECORDS))),
        ("t.json", json.dumps({"version": 1, "data": RECORDS})),
        ("t.json", '["a, b", "é"]'),
        ("t.json", '{"id": [1, 2], "text": ["a, b", "é"]}'),
        ("t.json", '{"id": {"0": 1, "1": 2}, "text": {"0": "a, b", "1": "é"}}'),
    ],
)
def test_every_way_of_saving_gives_the_same_texts(tmp_path, name, content, newline, encoding):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    (batch,) = read(tmp_path / name, TEXT)
    assert [sample.text for sample in batch.samples] == ["a, b", "é"]
    assert batch.feed["input_ids"].tolist() == [[1, 3, 2], [4, 0, 0]]
    assert batch.feed["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    assert texts(tmp_path / "t.parquet") == ["a, b", "é"]
    (tmp_path / "t.parquet").write_text("a, b")
    with pytest.raises(CalibrantError, match=r"t\.parquet is damaged"):
        texts(tmp_path / "t.parquet")


def test_records_in_memory():
    assert texts(iter(RECORDS)) == ["a, b", "é"]


@given(st.text("aé\U0001f600\r\n", max_size=30), st.sampled_from(["utf-8", "utf-16"]), st.integers(1, 7))
def test_lines_are_those_of_pythons_own_reader_wherever_a_chunk_ends(tmp_path, monkeypatch, text, encoding, chunk):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", chunk)
    (tmp_path / "t.txt").write_bytes(text.encode(encoding))
    found = [line.removesuffix("\n") for line in lines.read_lines(tmp_path / "t.txt")]
    assert found == (tmp_path / "t.txt").read_text(encoding).splitlines()


@given(st.lists(st.text('ab ,"\t\n', min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=6))
def test_a_tsv_from_csv_writer_gives_back_its_texts(tmp_path, written):
    assume(not any("\t" in text and "\n" in text for text in written))  # such a cell can look like whole rows
    with (tmp_path / "t.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text", "n"), *((0, text, 0) for text in written)])
    assert texts(tmp_path / "t.tsv") == written


@pytest.mark.parametrize(
    "written",
    [['"a" b', '"a, b"'], ['"a b"', "b"], ['"a, b"', "b, a"], ['"a', "b", 'a"'], ['a ""b""', '"']],
)
def test_in_an_unquoted_tsv_quotation_marks_are_text(write, written):
    assert texts(write("t.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in written))) == written


@pytest.mark.parametrize(("name", "column"), [("sst2/dev.tsv", 0), ("stsb/dev.tsv", 1), ("stsb/test.tsv", 0)])
def test_glue_tables_are_split_at_tabs(shared, name, column):
    header, *rows = [line.split("\t") for line in (shared / "data" / name).read_text("utf-8").splitlines()]
    assert texts(shared / "data" / name, text_column=header[column]) == [row[column] for row in rows]


def test_a_text_is_named_after_the_line_where_it_begins(write):
    found = samples(write("t.csv", '# notes\nid,text\n1,"a\nb"\n\n2,a\n'), TEXT)
    assert [sample.name for sample in found] == ["t.csv, line 3", "t.csv, line 6"]


def test_half_of_a_surrogate_pair_is_replaced(write):
    assert texts(write("t.jsonl", '{"text": "a \\ud83d"}\n')) == ["a \ufffd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"left,right\na,b\n", "--text-column, one of: left, right"),
        ("t.csv", b"left,right\na,question\nb,b\n", "--text-column, one of: left, right"),
        ("t.csv", b"id,text\n1,a,b\n", "line 2: 3 fields"),
        ("t.csv", b"id,text\n1\n", "line 2 has fewer fields"),
        ("t.txt", "é\n".encode("latin-1"), "not UTF-8"),
        ("t.txt", "a\n".encode("utf-16-le"), "NUL"),
        ("t.json", b'{"a": [1], "b": [1, 2]}', "no list of records"),
        ("t.jsonl", b'{"text": 1}', "line 1 holds int"),
        ("t.xml", b"<texts>a</texts>", "not a kind of data"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CalibrantError, match=message):
        texts(tmp_path / name)


@pytest.mark.parametrize("content", ['[\n"a"]\n', '{"note": "a"}\n'])
def test_a_structured_file_under_the_wrong_name_gets_a_warning(write, content):
    with pytest.warns(CalibrantWarning, match=r"t\.txt is read as one text a line"):
        texts(write("t.txt", content))


@pytest.mark.parametrize(
    ("header", "column"), [("sentence1,sentence2", None), ("premise,hypothesis", None), ("L,R", "l, r")]
)
def test_pairs_are_encoded_with_token_types(write, header, column):
    write("t.csv", f"{header}\na b,é\nb,a\n")
    (batch,) = read("t.csv", PAIRS, tokenizer=tokenizer(special_tokens=True), text_column=column)
    assert batch.feed["input_ids"].tolist() == [[5, 1, 2, 6, 4, 6], [5, 2, 6, 1, 6, 0]]
    assert batch.feed["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]
    assert [sample.second_text for sample in batch.samples] == ["é", "a"]


def test_a_model_without_token_types_gets_pairs_only_on_request(write):
    write("t.csv", "sentence1,sentence2\na,b\n")
    with pytest.warns(CalibrantWarning, match="--text-column sentence1,sentence2"):
        assert read("t.csv", TEXT)[0].feed["input_ids"].tolist() == [[1]]
    assert read("t.csv", TEXT, text_column="sentence1,sentence2")[0].feed["input_ids"].tolist() == [[1, 2]]
    assert read("t.csv", TEXT, text_column="Sentence2")[0].feed["input_ids"].tolist() == [[2]]


@pytest.mark.parametrize(
    "names",
    [("input_mask", "segment_ids", "input_ids"), ("input_mask:0", "input_type_ids:0", "input_word_ids:0")],
)
def test_berts_other_input_names(names):
    (batch,) = read(["a b", "b"], token_inputs(*names))
    assert [batch.feed[name].tolist() for name in names] == [[[1, 1], [1, 0]], [[0, 0], [0, 0]], [[1, 2], [2, 0]]]


def test_the_tokenizers_own_length_and_padding_are_followed(write):
    settings = json.loads(tokenizer().to_str())
    settings["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    settings["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    settings["padding"] |= {"pad_id": 6, "pad_type_id": 0, "pad_token": "[SEP]"}
    folder = Path(write("model/tokenizer.json", json.dumps(settings))).parent
    source = ["a a a a a", "b"]
    assert read(source, TEXT, tokenizer=folder)[0].feed["input_ids"].tolist() == [[1, 1, 1], [2, 6, 6]]
    fixed = [integers(spec.name, "N", 4) for spec in TEXT]
    assert read(source, fixed, tokenizer=folder)[0].feed["input_ids"].tolist() == [[1, 1, 1, 1], [2, 6, 6, 6]]
