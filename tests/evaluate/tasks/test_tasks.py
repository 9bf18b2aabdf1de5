import itertools

import numpy as np
import pytest

from calibrant import CalibrantError
from calibrant.evaluate.verdict import Verdict
from tests.evaluate.tasks.judging import images, judge, noisy
from tests.support import normal

TOKENS = {"input_ids": np.random.default_rng(0).integers(0, 50, (8, 12)), "attention_mask": np.ones((8, 12), int)}
PAIRS = TOKENS | {"token_type_ids": np.tile(np.arange(12) // 6, (8, 1))}


@pytest.mark.parametrize(
    ("task", "outputs", "feed", "producer"),
    [
        ("classification", {"logits": normal(8, 5)}, None, "Gemm"),
        ("classification", {"y": normal(8, 1000)}, images(8), "Gemm"),
        ("classification", {"y": np.arange(8)}, None, "ArgMax"),
        ("token-classification", {"logits": normal(8, 12, 9)}, TOKENS, "Add"),
        ("token-classification", {"logits": 9 * np.eye(50, dtype="f")[TOKENS["input_ids"]]}, TOKENS, "Add"),
        ("language-modelling", {"logits": normal(8, 12, 50), "present.0.key": normal(8, 2, 12, 4)}, TOKENS, "Add"),
        ("segmentation", {"logits": normal(8, 5, 16, 16)}, images(8), "Conv"),
        ("embedding", {"last_hidden_state": normal(8, 12, 32)}, TOKENS, "Add"),
        ("embedding", {"image_embeds": normal(8, 32)}, images(8), "MatMul"),
        ("ranking", {"logits": normal(8, 1)}, PAIRS, "Gemm"),
        ("ranking", {"items": np.tile(np.arange(5), (8, 1))}, None, "TopK"),
        ("regression", {"price": normal(8, 1)}, None, "Gemm"),
        ("generic", {"y": normal(8, 10)}, None, "Gemm"),
        ("generic", {"y": normal(8, 3, 64, 64)}, images(8), "Conv"),
        ("generic", {"y": normal(8, 100, 6)}, images(8), "Concat"),
        ("generic", {"scores": np.abs(np.tanh(normal(8, 14)))}, None, "Sigmoid"),
        ("generic", {"start_logits": normal(8, 12), "end_logits": normal(8, 12, seed=1)}, TOKENS, "Split"),
    ],
)
def test_recognition(task, outputs, feed, producer):
    accuracy = judge(outputs, feed=feed, producer=producer)
    assert (accuracy.task.name, accuracy.task.agreement) == (task, pytest.approx(1))
    assert (accuracy.task.float, accuracy.scoring.worst) == (None, [])
    assert accuracy.verdict in (Verdict.CLOSE, Verdict.INCONCLUSIVE)  # eight answers are too few to be counted


def test_a_named_task_overrides_and_must_fit():
    outputs = {"logits": normal(8, 10)}
    for task in ("embedding", "ranking", "regression", "generic"):
        assert judge(outputs, task=task).task.name == task
    for task in ("detection", "segmentation", "language-modelling", "token-classification"):
        with pytest.raises(CalibrantError, match=rf"{task} does not fit.*'logits' \(8, 10\)"):
            judge(outputs, task=task)
    with pytest.raises(CalibrantError, match="Did you mean 'detection'"):
        judge(outputs, task="detecton")


def test_classification_matches_numpy():
    want = normal(300, 10)
    got = noisy(want, 0.4)
    labels = noisy(want, 0.3, seed=2).argmax(1)
    accuracy = judge({"logits": want}, {"logits": got}, labels=labels.tolist())
    task = accuracy.task
    assert (task.metric, task.samples) == ("top-1 accuracy", 300)
    assert (task.agreement, task.float, task.quantized) == pytest.approx(
        [
            np.mean(a == b)
            for a, b in [(want.argmax(1), got.argmax(1)), (want.argmax(1), labels), (got.argmax(1), labels)]
        ]
    )
    assert task.interval[0] < accuracy.scoring.drop.value == pytest.approx(task.float - task.quantized)
    assert accuracy.verdict is Verdict.DIFFERENT


def test_intervals_cover_the_truth_and_have_a_width_when_nothing_changed():
    want = {"logits": np.tile(np.float32([1, 0]), (60, 1))}
    covered = 0
    for seed in range(40):
        kept = np.random.default_rng(seed).random((60, 1)) < 0.9
        low, high = judge(want, {"logits": np.where(kept, want["logits"], -want["logits"])}).task.interval
        covered += low <= 0.9 <= high and high - low < 0.25
    assert covered >= 36
    assert judge(want).task.interval == pytest.approx((60 / 61, 1))
    assert judge(want, labels=[0] * 60).task.interval == pytest.approx((-1 / 61, 1 / 61))
    assert judge({"y": np.arange(60)}, producer="ArgMax").task.interval == pytest.approx((0.9398, 1), abs=1e-4)


def test_few_samples_are_called_so_and_raise_no_alarm():
    want = np.float32([[9, 8.99, -9]] * 3)
    accuracy = judge({"logits": want}, {"logits": want + np.float32([[0, 0.1, 0], [0, 0, 0], [0, 0, 0]])})
    assert accuracy.verdict is Verdict.INCONCLUSIVE
    assert judge({"logits": normal(100, 5)}).verdict is Verdict.CLOSE


@pytest.mark.parametrize(
    ("count", "labels", "options"),
    [
        (3, ["ant", "bee", "cat"], {}),
        (4, ["ant", "bee", "cat"], {"classes": ("ant", "bee", "cat", "dog")}),
        (3, ["Zebra", "tabby_cat", "ant"], {"metadata": {"names": "{0: 'zebra', 1: 'cat, tabby cat', 2: 'ant'}"}}),
        (12, ["0", "1", "2"], {"classes": ("0", "1", "10", "2")}),
        (3, list(np.eye(3)), {}),
    ],
)
def test_labels_are_mapped_onto_the_classes(count, labels, options):
    assert judge({"logits": 3 * np.eye(3, count, dtype="f")}, labels=labels, **options).task.float == 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_background_class_is_allowed_for(first):
    assert judge({"logits": 3 * np.eye(3, 1001, 1, dtype="f")}, labels=range(first, first + 3)).task.float == 1


@pytest.mark.parametrize("labels", [[0, 1, 5], [0, 1, -1], [0.5, 1, 2], ["a", "b", "c"], list(normal(3, 2))])
def test_labels_that_do_not_fit_give_no_metric(labels):
    accuracy = judge({"logits": normal(3, 5)}, labels=labels)
    assert (accuracy.task.float, accuracy.task.agreement, bool(accuracy.scoring.label_problem)) == (None, 1, True)


def test_labels_that_the_float_model_cannot_guess_are_doubted():
    logits = normal(200, 10)
    assert judge({"logits": logits}, labels=(logits.argmax(1) + 1) % 10).scoring.is_at_chance
    assert not judge({"logits": logits}, labels=logits.argmax(1)).scoring.is_at_chance


def test_tokens_are_scored_without_padding():
    want = normal(8, 12, 9)
    got = noisy(want, 0.5)
    real = np.arange(12) < np.arange(4, 12)[:, None]
    labels = np.where(np.arange(12) > 0, want.argmax(2), -100)
    feed = TOKENS | {"attention_mask": real * 1}
    task = judge({"logits": want}, {"logits": got}, feed=feed, labels=list(labels)).task
    same = want.argmax(2) == got.argmax(2)
    assert (task.agreement, task.float, task.quantized) == (same[real].mean(), 1, same[real & (labels >= 0)].mean())


def test_background_pixels_do_not_hide_a_lost_object():
    labels = np.zeros((8, 20, 20), int)
    labels[:, :2, :2] = 1
    want = np.stack([np.full(labels.shape, 5.0), 4.99 + 0.02 * labels], 1).astype("f") + normal(8, 1, 20, 20) * 9
    got = want - np.float32([0, 0.02]).reshape(2, 1, 1)
    accuracy = judge({"logits": want}, {"logits": got}, feed=images(8), labels=list(labels))
    assert (accuracy.task.agreement, accuracy.task.float, accuracy.task.quantized) == (0.99, 1, 0.495)
    assert judge({"logits": want}, {"logits": got}, feed=images(8)).verdict is Verdict.COLLAPSED


def test_perplexity_is_the_metric_where_texts_carry_labels():
    want = normal(8, 12, 50)
    accuracy = judge({"logits": want}, {"logits": 2 * want}, feed=TOKENS, labels=list(TOKENS["input_ids"]))
    logs = want - np.log(np.exp(want).sum(2, keepdims=True))
    expected = np.exp(-np.take_along_axis(logs[:, :-1], TOKENS["input_ids"][:, 1:, None], 2).mean())
    assert accuracy.task.float == pytest.approx(expected, rel=1e-4)
    assert accuracy.scoring.drop.value == accuracy.task.quantized - accuracy.task.float > 0


def test_embeddings_keep_their_neighbours():
    want = normal(80, 16)
    got = noisy(want, 0.2)

    def nearest(vectors):
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-units @ units.T, axis=1)[:, 1:11]

    labels = (want[:, 0] > 0) * 1
    task = judge({"embedding": want}, {"embedding": got}, labels=labels).task
    kept = np.mean([np.isin(a, b) for a, b in zip(nearest(want), nearest(got), strict=True)])
    assert (task.agreement, task.quantized) == pytest.approx((kept, np.mean(labels[nearest(got)[:, 0]] == labels)))
    assert judge({"embedding": want}, {"embedding": want[:, ::-1]}).task.agreement < 0.3


def test_scores_keep_their_order():
    want = normal(30, 1)
    got = noisy(want, 0.5)
    labels = noisy(want, 1, seed=5)[:, 0] > 0
    task = judge({"y": want}, {"y": got}, task="ranking", labels=labels * 1).task
    kept = [(want[a] > want[b]) == (got[a] > got[b]) for a, b in itertools.combinations(range(30), 2)]
    assert (task.agreement, task.float) == pytest.approx((np.mean(kept), np.mean(want[labels] > want[~labels].T)))


def test_items_count_in_any_order():
    want = np.arange(200).reshape(20, 10)
    got = want[:, ::-1].copy()
    got[:, 0] = -1
    accuracy = judge({"items": want}, {"items": got}, producer="TopK")
    assert (accuracy.task.agreement, accuracy.verdict) == (0.9, Verdict.CLOSE)


def test_regression_is_judged_by_its_worst_number():
    want = normal(100, 2) * np.float32([1000, 1]) + np.float32([0, 2])
    got = want + np.float32([0.2, 0.2])
    accuracy = judge({"y": want}, {"y": got}, labels=list(want))
    assert (accuracy.task.name, accuracy.task.agreement) == ("regression", pytest.approx(1 - 0.2 / want[:, 1].std()))
    assert accuracy.scoring.drop.value == pytest.approx(0.2, rel=1e-3)
