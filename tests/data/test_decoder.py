import numpy as np
import pytest
from tokenizers import Tokenizer, models

from calibrant import CalibrantError
from tests.data.reading import ROWS, TEXT, X, floats, integers, read


def test_a_decoder_gets_windows_positions_and_an_empty_cache():
    specs = [*TEXT, integers("position_ids", "N", "T"), floats("past_key_values.0.key", "N", 3, "P", 8)]
    first, second = read(["a b a", "b b a a"], specs, max_length=3)
    assert first.feed["input_ids"].tolist() == [[1, 2, 1]]
    assert second.feed["input_ids"].tolist() == [[2, 2, 1]]
    assert first.feed["position_ids"].tolist() == [[0, 1, 2]]
    assert first.feed["past_key_values.0.key"].shape == (1, 3, 0, 8)
    assert [(sample.name, sample.text) for sample in second.samples] == [("the data, window 2", "b b a")]


def test_positions_skip_padding_on_the_left():
    batch = {"input_ids": np.array([[0, 0, 7, 8]]), "attention_mask": np.array([[0, 0, 1, 1]])}
    (found,) = read([batch], [*TEXT, integers("position_ids", "N", "T")])
    assert found.feed["position_ids"].tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("cache", "shape"),
    [
        (floats("past_0", 2, "N", 12, "P", 64), (2, 1, 12, 0, 64)),
        (floats("past_0", 2, 1, 12, "P", 64), (2, 1, 12, 0, 64)),
        (floats("past_value", "N", 2, None, 16), (1, 2, 0, 16)),
        (floats("past_conv.0", "N", 8, 3), (1, 8, 3)),
    ],
)
def test_caches_of_other_layouts(cache, shape):
    assert read(["a b"], [*TEXT, cache])[0].feed[cache.name].shape == shape


def test_a_cache_of_unknown_size_is_refused():
    with pytest.raises(CalibrantError, match=r"'past_key'.*head_size.*Add it to the data"):
        read(["a b"], [*TEXT, floats("past_key", "N", 2, "P", "head_size")])


@pytest.mark.parametrize(
    "forgotten",
    [floats("past_observed_mask", "N", 4), floats("past_values", "N", "T", 3), floats("past_frames", "N", 2, "H", 8)],
)
def test_a_name_that_begins_with_past_does_not_make_a_cache(forgotten):
    with pytest.raises(CalibrantError, match=f"lacks the model's input '{forgotten.name}'"):
        read([{"x": ROWS}], [*X, forgotten])


def test_texts_are_joined_by_line_breaks():
    characters = Tokenizer(models.BPE({"a": 0, "b": 1, "\n": 2}, []))
    (batch,) = read(["ab", "b"], TEXT[:1], tokenizer=characters)
    assert batch.feed["input_ids"].tolist() == [[0, 1, 2, 1, 2]]
