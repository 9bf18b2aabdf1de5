"""Embedding models with their pooling, prompts and pairs, and CLIP and SigLIP, against figures worked out here."""

import numpy as np
import pytest
import torch
from PIL import Image

import calibrant
from calibrant.evaluate.tasks.pooling import Pooling
from tests.evaluate.tasks.judging import judge, noisy
from tests.hub.folders import embedding_checkpoint, make, save_photos, sentences, two_tower_checkpoint
from tests.support import decibels, normal, session


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def kept(before, after, count):
    old, new = (np.argsort(-similarities)[:, :count] for similarities in (before, after))
    return np.mean([len(set(first) & set(second)) / count for first, second in zip(old, new, strict=True)])


def recall(similarities):
    return np.mean(similarities.argmax(1) == np.arange(len(similarities)))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [3]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [1]),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True}, [6, 3]),
        ({"pooling_mode": "lasttoken"}, [2]),
        ({"pooling_mode": ["weightedmean", "mean_sqrt_len_tokens"]}, [19 / 6, 9 / 3**0.5]),
        ({"pooling_mode": "mean", "include_prompt": False}, [4]),
    ],
)
def test_each_pooling_leaves_out_the_padding(config, expected):
    states = np.array([[[1], [6], [2], [np.nan]]], "f")
    pooled = Pooling.of(config).pooled(states, np.array([[True, True, True, False]]), np.array([1]))
    assert pooled[0].tolist() == pytest.approx(expected)


def test_damage_to_the_first_token_shows_only_where_it_is_the_vector():
    states = normal(40, 200, 16)
    damaged = states.copy()
    damaged[:, 0] = normal(40, 16, seed=1)
    by_first = {"calibrant.pooling": Pooling(("cls",)).as_metadata()}
    outputs = [{"last_hidden_state": each} for each in (states, damaged)]
    assert judge(*outputs, metadata=by_first).task.agreement < 0.4 < 0.8 < judge(*outputs).task.agreement


def test_photos_and_texts_are_judged_in_both_directions():
    photos = unit(normal(40, 16))
    want = {"image_embeds": photos, "text_embeds": unit(noisy(photos, 0.3))}
    got = {name: unit(noisy(vectors, 0.05, seed=len(name))) for name, vectors in want.items()}
    before, after = (each["image_embeds"] @ each["text_embeds"].T for each in (want, got))
    score = judge(want, got, labels=[1] * 40).task
    assert (score.name, score.metric) == ("retrieval", "recall at 1")
    assert score.agreement == pytest.approx((kept(before, after, 10) + kept(before.T, after.T, 10)) / 2)
    assert score.quantized == pytest.approx((recall(after) + recall(after.T)) / 2)
    swapped = {"image_embeds": photos, "text_embeds": want["text_embeds"][::-1]}
    assert judge(want, swapped).verdict == "collapsed"


def test_pairs_are_judged_as_retrieval_with_the_models_prompts_and_pooling(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": False}
    model = embedding_checkpoint(tmp_path / "model", pooling, {"query": "7 8 ", "document": "9 "})
    passages = sentences(40)
    queries = [" ".join(passage.split()[1:5]) for passage in passages]
    pairs = [{"query": query, "passage": passage} for query, passage in zip(queries, passages, strict=True)]
    result = calibrant.quantize(tmp_path / "model", pairs, eval_data=pairs, output=tmp_path / "out")
    written = session(tmp_path / "out/model.onnx")

    def of_float(ids):
        return model(torch.tensor(ids)).last_hidden_state.detach().numpy()

    def of_quantized(ids):
        return written.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]

    def vectors(run, prompt, texts):
        rows = [np.array([[1, *prompt, *map(int, text.split()), 2]]) for text in texts]
        return unit(np.array([run(ids)[0, 1 + len(prompt) :].mean(0) for ids in rows]))

    before, after = (vectors(run, [7, 8], queries) @ vectors(run, [9], passages).T for run in (of_float, of_quantized))
    score = result.comparison.task
    assert (score.name, score.float) == ("retrieval", pytest.approx(recall(before)))
    assert score.agreement == pytest.approx(kept(before, after, 10), abs=0.006)

    graded = [pair | {"label": index % 2} for index, pair in enumerate(pairs)]
    own = before.diagonal()
    score = calibrant.compare(tmp_path / "model", result, graded).task
    assert (score.metric, score.float) == ("pairwise accuracy", pytest.approx(np.mean(own[1::2, None] > own[::2])))


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_two_tower_checkpoint_takes_photos_with_captions(tmp_path, family):
    model = two_tower_checkpoint(tmp_path / "model", family)
    names = save_photos(tmp_path / "photos", 50)
    captions = dict(zip(names, sentences(50), strict=True))
    make(tmp_path / "photos", {name.replace(".png", ".txt"): text for name, text in captions.items()})
    result = calibrant.quantize(tmp_path / "model", tmp_path / "photos", output=tmp_path / "out")
    assert (result.comparison.task.name, result.comparison.task.metric) == ("retrieval", "recall at 1")

    rows = [[1, *map(int, text.split()), 2] for text in sentences(2, seed=1)]
    feed = {"input_ids": np.array([row + [2] * (16 - len(row)) for row in rows])}
    pixels = np.array([Image.open(tmp_path / "photos" / name) for name in names[:5]], "f")
    feed["pixel_values"] = pixels.transpose(0, 3, 1, 2) / 127.5 - 1
    if family == "CLIP":
        feed["attention_mask"] = np.ones_like(feed["input_ids"])
    expected = model(**{name: torch.tensor(array) for name, array in feed.items()})
    outputs = ["image_embeds", "text_embeds"]
    for name, got in zip(outputs, session(tmp_path / "out/model.onnx").run(outputs, feed), strict=True):
        assert 15 < decibels(expected[name].detach().numpy(), got) < 80
