import json

import numpy as np
import onnx
import pytest

from calibrant import CalibrantError
from calibrant.backends.onnx.seq2seq.decoding import read_decoding
from calibrant.backends.onnx.seq2seq.generating import NO_TOKEN, Generator
from calibrant.backends.onnx.seq2seq.stored import load_seq2seq
from calibrant.backends.onnx.session import Session
from calibrant.errors import CalibrantWarning
from calibrant.hub import find_folder
from tests.backends.onnx.seq2seq.folders import LAYOUTS, VOCABULARY, Plain, feed_of, prompts, write_folder

WHISPER = {
    "no_timestamps_token_id": 93,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 80, "<|de|>": 81, "<|hi|>": 82},
    "task_to_id": {"transcribe": 90, "translate": 91},
    "forced_decoder_ids": [[1, None], [2, 90]],
}


def generator_of(folder):
    return Generator(load_seq2seq(find_folder(folder)), lambda graph: Session.of(graph.model, graph.name).run)


def padded(texts):
    rows = [feed_of(text)["input_ids"][0] for text in texts]
    tokens = np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).astype(np.int64)}


def generated(folder, texts):
    generator = generator_of(folder)
    tokens = generator.generate(generator.encode(padded(texts), "the prompts")).tokens
    return [row[row != NO_TOKEN].tolist() for row in tokens]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_padded_batch_with_a_cache_gives_what_each_prompt_gives_without(tmp_path, layout):
    folder = write_folder(tmp_path, layout)
    plain = Plain(folder)
    expected = [plain.tokens(feed_of(text)) for text in prompts(12)]
    assert len(set(map(len, expected))) > 2
    assert generated(folder, prompts(12)) == expected


def test_following_other_tokens_gives_their_logits(tmp_path):
    folder = write_folder(tmp_path)
    generator = generator_of(folder)
    feed = feed_of("w9 w20 w31")
    steps = generator.follow(generator.encode(feed, "a prompt"), np.array([[0, 50, 60, 70, 1]]))
    np.testing.assert_allclose(np.concatenate(steps), Plain(folder).logits(feed, [0, 50, 60, 70]), atol=1e-4)


def test_suppressed_tokens_are_never_written(tmp_path):
    usual = generated(write_folder(tmp_path / "usual"), prompts(8))
    firsts = sorted({tokens[1] for tokens in usual})
    later = sorted({tokens[-1] for tokens in usual} - set(firsts))
    folder = write_folder(tmp_path / "strict", suppress_tokens=later, begin_suppress_tokens=firsts)
    strict = generated(folder, prompts(8))
    assert not {tokens[1] for tokens in strict} & set(firsts)
    assert {token for tokens in strict for token in tokens[2:]} & set(firsts)
    assert not {token for tokens in strict for token in tokens[1:]} & set(later)


def test_whisper_tells_the_language_among_its_own_tokens(tmp_path):
    folder = write_folder(tmp_path, **WHISPER)
    plain = Plain(folder)
    languages = [80 + int(plain.logits(feed_of(text), [0])[0, 80:83].argmax()) for text in prompts(12)]
    assert len(set(languages)) > 1
    assert [tokens[:4] for tokens in generated(folder, prompts(12))] == [[0, each, 90, 93] for each in languages]


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        (WHISPER | {"language": "<|de|>", "task": "translate"}, [0, 81, 91, 93]),
        (WHISPER | {"forced_decoder_ids": [[1, 82], [2, 91]]}, [0, 82, 91, 93]),
        (WHISPER | {"language": "en", "forced_decoder_ids": None}, [0, 80, 90, 93]),
        ({"no_timestamps_token_id": 93, "is_multilingual": False}, [0, 93]),
        ({"decoder_start_token_id": 2, "forced_bos_token_id": 7}, [2, 7]),  # BART starts with its end token
    ],
)
def test_a_text_starts_as_the_config_says(tmp_path, settings, start):
    (tokens,) = generated(write_folder(tmp_path, **settings), prompts(1))
    assert tokens[: len(start)] == start
    assert len(tokens) > len(start)


def test_the_length_is_bounded_by_the_config_and_by_the_positions(tmp_path):
    folder = write_folder(tmp_path, eos_token_id=[], max_new_tokens=3)
    assert len(generated(folder, prompts(1))[0]) == 4
    (folder / "generation_config.json").unlink()
    config = {"decoder": {"bos_token_id": 0, "max_position_embeddings": 6}}
    (folder / "config.json").write_text(json.dumps(config))
    assert len(generated(folder, prompts(1))[0]) == 6


def test_settings_that_are_not_followed_are_named(tmp_path):
    folder = write_folder(tmp_path, num_beams=4, no_repeat_ngram_size=3, repetition_penalty=1.0)
    with pytest.warns(CalibrantWarning, match="sets num_beams, no_repeat_ngram_size, but"):
        read_decoding(find_folder(folder))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoder_start_token_id": None}, "which token its decoder starts with"),
        ({"eos_token_id": "</s>"}, "is not the number of a token"),
        ({"suppress_tokens": [-1]}, "is not the number of a token"),
        ({"forced_decoder_ids": [1, 2]}, "cannot be read"),
        ({"max_length": 1}, "no room for a text"),
        (WHISPER | {"task": "sing"}, "cannot be read"),
        ({"suppress_tokens": [VOCABULARY]}, "has only 96"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, settings, message):
    with pytest.raises(CalibrantError, match=message):
        generated(write_folder(tmp_path, **settings), prompts(1))


def test_an_input_that_generating_does_not_know_is_refused(tmp_path):
    path = write_folder(tmp_path) / "decoder_model_merged.onnx"
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("speaker", onnx.TensorProto.FLOAT, [1, 4]))
    onnx.save(model, path)
    with pytest.raises(CalibrantError, match="has the input 'speaker'"):
        generated(tmp_path, prompts(1))
