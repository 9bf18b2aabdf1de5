import pytest

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import Side
from tests.data.reading import PAIRS, ROWS, TEXT, read, samples, texts, tokenizer, values
from tests.hub.folders import make

PAIR = [{"query": "a", "passage": "b b"}]


def embedder(folder, **settings):
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    return make(folder, {"modules.json": modules, "config_sentence_transformers.json": settings})


def test_a_prefix_is_tokenized_with_each_text_and_counted():
    (batch,) = read(["a", "", "b a"], TEXT, text_prefix="é , ", tokenizer=tokenizer(special_tokens=True))
    assert batch.feed["input_ids"].tolist() == [[5, 4, 3, 1, 6, 0], [5, 4, 3, 2, 1, 6]]
    assert [sample.prefix_tokens for sample in batch.samples] == [3, 3]


def test_a_reranker_gets_each_prefix_within_its_pair(tmp_path):
    folder = make(tmp_path, {"config.json": {"architectures": ["BertForSequenceClassification"]}})
    assert values(PAIR, PAIRS, text_prefix=["é ", ", "], model_folder=folder) == [[[4, 1, 3, 2, 2]]]


@pytest.mark.parametrize("architecture", ["BertModel", "T5EncoderModel", None])
def test_an_embedder_gets_the_texts_of_a_pair_one_by_one(tmp_path, architecture):
    folder = architecture and make(tmp_path, {"config.json": {"architectures": [architecture]}})
    query, passage = samples(PAIR, PAIRS, text_prefix=["é ", ", "], model_folder=folder)
    assert [(each.text, each.side) for each in (query, passage)] == [("é a", Side.QUERY), (", b b", Side.PASSAGE)]
    assert query.pair == passage.pair


def test_the_models_own_prompts_are_the_default(tmp_path):
    folder = embedder(
        tmp_path, prompts={"query": "é ", "document": "", "passage": ", ", "x": "b "}, default_prompt_name="x"
    )
    assert texts(PAIR, model_folder=folder) == ["é a", ", b b"]
    assert texts(["a"], model_folder=folder) == ["b a"]
    assert texts(PAIR, model_folder=folder, text_prefix="") == ["a", "b b"]


def test_the_command_takes_one_prefix_for_each_column():
    from calibrant.cli import app

    command = ["compare", "a", "b", "--data", "c", "--text-prefix", "query: ", "--text-prefix", "- passage, "]
    _, bound, _ = app.parse_args(command)
    assert bound.arguments["reading"].data("c").text_prefix == ["query: ", "- passage, "]


def test_prefixes_that_cannot_apply_are_refused(tmp_path):
    with pytest.raises(CalibrantError, match="two text prefixes"):
        texts(["a"], text_prefix=["é ", ", "])
    with pytest.raises(CalibrantError, match="one for each column"):
        Data(["a"], text_prefix=["a", "b", "c"])
    with pytest.raises(CalibrantError, match="one of its columns"):
        texts(iter(PAIR), model_folder=embedder(tmp_path), labels=[1])
    with pytest.warns(CalibrantWarning, match="text_prefix has no effect"):
        read(ROWS, text_prefix="query: ")
