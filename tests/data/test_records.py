"""Tables, Parquet files and long lines, as people save them."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from calibrant.data.tokenizer import CHARACTERS_AT_ONCE, Tokenizer
from tests.data.reading import TEXT, X, labels, samples, texts, values
from tests.hub.folders import make

TABLE = "text,label\na,1\nb,0\na b,1\n"


@pytest.mark.parametrize("last", ["Total,2", "Grand Total:,2\nAverage,0.67", 'Summe,"2,00"', "合计,2", "TOTAL,"])
def test_a_row_of_totals_is_no_sample(write, last):
    write("t.csv", f"{TABLE}\n{last}\n")
    assert (texts("t.csv"), labels("t.csv", TEXT)) == (["a", "b", "a b"], [1, 0, 1])


def test_a_table_pasted_from_markdown_loses_its_fence(write):
    assert texts(write("t.csv", f"```csv\n{TABLE}```\n")) == ["a", "b", "a b"]


def test_an_empty_text_file_beside_others_is_passed_over(write):
    assert texts([Path(write("empty.txt", "")), Path(write("t.txt", "a\n"))]) == ["a"]


@pytest.mark.parametrize("rows", ["total,1", "total,7\nb,7", "total recall,2"])
def test_a_text_that_only_begins_so_is_one(write, rows):
    assert texts(write("t.csv", TABLE + rows))[3].startswith("total")


def test_a_row_of_totals_is_no_label(write):
    write("labels.csv", "id,label\n1,5\n2,7\nTotal,12\n")
    assert labels([[[0.0] * 4] * 2], X, labels="labels.csv") == [5, 7]


def test_a_table_or_json_lines_saved_as_txt_is_read_as_such(write):
    Path("excel.txt").write_bytes(TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"))
    write("lines.txt", "".join(json.dumps({"text": text}) + "\n" for text in ("a", "b", "a b")))
    for name in ("excel.txt", "lines.txt", write("commas.txt", TABLE)):
        assert texts(name) == ["a", "b", "a b"]
    assert texts(write("prose.txt", "Text, as we know\nis long, too\n")) == ["Text, as we know", "is long, too"]


def test_a_classifier_without_token_types_gets_pairs(write):
    folder = make("roberta", {"config.json": {"architectures": ["RobertaForSequenceClassification"]}})
    (sample,) = samples(write("t.csv", "premise,hypothesis\na,b\n"), TEXT, model_folder=folder)
    assert (sample.text, sample.second_text) == ("a", "b")


@pytest.mark.parametrize("config", [{}, {"is_encoder_decoder": True}, {"architectures": ["LlamaForCausalLM"]}])
def test_only_the_parquet_columns_that_are_used_are_read(write, monkeypatch, config):
    times = pa.array([1_700_000_000_123_456_789] * 600, pa.timestamp("ns"))
    table = pa.table({"created": times, "html": ["<p>"] * 600, "text": ["a", "b", "a b"] * 200})
    parquet.write_table(table, "t.parquet", row_group_size=100)
    asked = []
    read = parquet.ParquetFile.iter_batches
    monkeypatch.setattr(
        parquet.ParquetFile,
        "iter_batches",
        lambda *given, columns: asked.extend(columns) or read(*given, columns=columns),
    )
    found = texts("t.parquet", model_folder=make("model", {"config.json": config}))
    assert " ".join(found).startswith("a b a b a b a b")
    assert set(asked) == {"text"}
    assert len(asked) < 4


def test_arrays_in_parquet_are_read_beside_times(write):
    times = pa.array([1_700_000_000_123_456_789] * 2, pa.timestamp("ns"))
    parquet.write_table(pa.table({"at": times, "x": [[1.0] * 4, [2.0] * 4], "label": [3, 4]}), "t.parquet")
    assert (values("t.parquet"), labels("t.parquet")) == ([[[1.0] * 4], [[2.0] * 4]], [3, 4])


@pytest.mark.parametrize("specs", [TEXT, TEXT[:1]], ids=["encoder", "decoder"])
def test_a_long_line_is_tokenized_a_little_at_a_time_to_the_same_tokens(write, monkeypatch, specs):
    lengths = []
    for name in ("encode", "bare_ids"):
        method = getattr(Tokenizer, name)
        monkeypatch.setattr(
            Tokenizer,
            name,
            lambda self, text, *more, method=method: lengths.append(len(text)) or method(self, text, *more),
        )
    rows = [row for batch in values(write("t.txt", "a b é " * 100_000), specs, max_length=300) for row in batch]
    assert rows == [[1, 2, 4] * 100] * (1 if specs is TEXT else 1000)
    assert max(lengths) <= 2 * CHARACTERS_AT_ONCE
