import json
from pathlib import Path

import numpy as np
import pytest

from calibrant import CalibrantError, Data
from calibrant.data import InputSpec, batches, complete_data, with_absolute_paths
from tests.data.reading import TEXT, floats, integers, tokenizer

POSITIONS = integers("position_ids", "N", "T")
LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 48}
GENAI = {"head_size": 5, "num_key_value_heads": 3, "inputs": {"past_key_names": "key_cache_%d"}}


@pytest.fixture
def model(write):
    def write_model(**files):
        write("model/tokenizer.json", tokenizer().to_str())
        for name, settings in files.items():
            write(f"model/{name}.json", json.dumps(settings))

    return write_model


def read(source, specs=TEXT, **options):
    return list(batches(complete_data(Data(source, **options), Path("model")), specs))


@pytest.mark.filterwarnings("error")
def test_each_kind_of_data_gets_only_what_it_needs(model, write):
    model(preprocessor_config={"size": 4, "do_normalize": False, "do_rescale": False})
    arrays = {"input_ids": [[2, 2]], "attention_mask": [[1, 1]]}
    for source in (write("texts/a.txt", "b b"), "texts", ["b b"], [arrays], write("t.jsonl", json.dumps(arrays))):
        assert read(source)[0].feed["input_ids"].tolist() == [[2, 2]]
    write("photos/a.png", np.full((9, 9, 3), 200, np.uint8))
    write("photos/captions.txt", "a b")
    for source in ("photos", ["photos/a.png"]):
        pixels = read(source, [floats("pixel_values", "N", 3, "H", "W")])[0].feed["pixel_values"]
        assert np.array_equal(pixels, np.full((1, 3, 4, 4), 200))


def test_what_the_user_gave_stays_and_a_worker_finds_the_folder(model):
    model()
    assert complete_data(Data("a.txt", tokenizer="other"), Path("model")).tokenizer == "other"
    assert with_absolute_paths(complete_data(Data("a.txt"), Path("model"))).model_folder == Path("model").absolute()


def test_a_folder_from_before_tokenizer_json(write):
    pytest.importorskip("transformers")
    write("model/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
    write("model/tokenizer_config.json", '{"tokenizer_class": "BertTokenizer"}')
    assert read(["Hello"])[0].feed["input_ids"].tolist() == [[2, 5, 3]]


@pytest.mark.parametrize(
    ("files", "cache", "shape"),
    [
        ({"config": LLAMA}, floats("past_key", "N", "heads", "P", "D"), (1, 2, 0, 8)),
        ({"config": LLAMA}, floats("past_key", None, None, None, None), (1, 2, 0, 8)),
        ({"config": LLAMA}, floats("past_key", "N", "past_length", "heads", "D"), (1, 0, 2, 8)),
        ({"config": LLAMA}, floats("past_key", "N", 2, "D", "sequence"), (1, 2, 8, 0)),
        ({"config": LLAMA}, floats("past_0", 2, "N", "heads", "P", "D"), (2, 1, 2, 0, 8)),
        ({"config": {"text_config": LLAMA | {"head_dim": 7}}}, floats("past_key", "N", 2, "P", "D"), (1, 2, 0, 7)),
        ({"config": {"n_head": 4}}, floats("past_key", "batch_size x num_heads", 8, "P"), (4, 8, 0)),
        ({"genai_config": {"model": {"decoder": GENAI}}}, floats("key_cache_11", "N", "H", "P", "D"), (1, 3, 0, 5)),
    ],
)
def test_the_config_gives_the_sizes_that_a_cache_leaves_open(model, files, cache, shape):
    model(**files)
    assert read(["a b"], [*TEXT, cache])[0].feed[cache.name].shape == shape


def test_an_input_is_no_cache_until_a_config_says_so(model):
    model(config=LLAMA)
    with pytest.raises(CalibrantError, match="lacks the model's input 'key_cache_0'"):
        read(["a b"], [*TEXT, floats("key_cache_0", "N", 2, "P", 8)])


def test_a_cache_of_fixed_length_is_masked_out(model):
    model()
    specs = [integers("input_ids", 1, 2), integers("attention_mask", 1, 5), floats("past_key", 1, 2, 3, 8), POSITIONS]
    specs += [integers("cache_position", 2), InputSpec("use_cache_branch", np.dtype(bool), (1,))]
    feed = read(["a b"], specs)[0].feed
    assert feed["attention_mask"].tolist() == [[0, 0, 0, 1, 1]]
    assert feed["position_ids"].tolist() == [feed["cache_position"].tolist()] == [[0, 1]]
    assert feed["use_cache_branch"].tolist() == [False]


def test_roberta_pads_and_counts_positions_in_its_own_way(model):
    model(config={"model_type": "roberta", "pad_token_id": 3, "max_position_embeddings": 7})
    feed = read(["a a a a a", "b"], [*TEXT, POSITIONS])[0].feed
    assert feed["input_ids"].tolist() == [[1, 1, 1], [2, 3, 3]]
    assert feed["position_ids"].tolist() == [[4, 5, 6], [4, 3, 3]]


def test_a_language_model_gets_windows_unless_it_was_made_to_embed(model):
    model(config={"architectures": ["LlamaForCausalLM"]})
    assert read(["a a a", "b"])[0].feed["input_ids"].tolist() == [[1, 1, 1, 2]]
    model(modules=[], sentence_bert_config={"max_seq_length": 2})
    assert read(["a a a", "b"])[0].feed["input_ids"].tolist() == [[1, 1], [2, 0]]


@pytest.mark.parametrize(
    ("record", "options", "prompt"),
    [
        ({"input": "a", "target": "b b"}, {}, "a"),
        ({"instruction": "a", "input": "é", "output": "b b"}, {}, "a\n\né"),
        ({"id": "7", "article": "a", "highlights": "b b"}, {}, "a"),
        ({"translation": {"en": "a", "de": "b b"}}, {"text_column": "en", "labels": "de"}, "a"),
    ],
)
def test_a_text_to_text_model_gets_prompts_with_their_answers(model, write, record, options, prompt):
    model(config={"is_encoder_decoder": True})
    (sample,) = read(write("prompts.jsonl", json.dumps(record)), **options)[0].samples
    assert (sample.text, sample.label) == (prompt, "b b")


def test_a_damaged_config_is_named(model):
    model(config=[])
    with pytest.raises(CalibrantError, match=r"config\.json holds no JSON object"):
        read(["a"])
