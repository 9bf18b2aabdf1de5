"""Transcription and generation, against jiwer and sacreBLEU."""

import numpy as np
import pytest

from calibrant.data import Sample
from calibrant.evaluate.intervals import Sampling
from calibrant.evaluate.scoring import score
from calibrant.evaluate.tasks.generation import Generation, chrf
from calibrant.evaluate.tasks.texts import WrittenTexts
from calibrant.evaluate.tasks.transcription import Transcription, word_error_rate, words_of

WORDS = ["a", "the", "cat", "cats", "sat", "on", "mat", "über", "doesn't", "x"]


def random_texts(random, count, fewest):
    return [" ".join(random.choice(WORDS, random.integers(fewest, 9))) for _ in range(count)]


def scored(task, pairs, labels=None):
    labels = labels or [None] * len(pairs)
    samples = [Sample(f"sample {index}", label) for index, label in enumerate(labels)]
    return score(task, [WrittenTexts(*pair) for pair in pairs], samples, Sampling(range(len(pairs)), range(len(pairs))))


@pytest.mark.parametrize("seed", range(20))
def test_the_word_error_rate_is_jiwers(seed):
    jiwer = pytest.importorskip("jiwer")
    random = np.random.default_rng(seed)
    references = random_texts(random, 5, fewest=1)
    texts = random_texts(random, 5, fewest=0)
    assert word_error_rate(references, texts)(np.ones(5)) == pytest.approx(jiwer.wer(references, texts))


@pytest.mark.parametrize("seed", range(20))
def test_chrf_is_sacrebleus_also_for_a_resample(seed):
    sacrebleu = pytest.importorskip("sacrebleu")
    random = np.random.default_rng(seed)
    references = [*random_texts(random, 3, fewest=1), "x"]
    texts = random_texts(random, 4, fewest=0)
    drawn = random.integers(0, 4, 3)
    expected = sacrebleu.corpus_chrf([texts[index] for index in drawn], [[references[index] for index in drawn]])
    assert chrf(references, texts)(np.bincount(drawn, minlength=4)) == pytest.approx(expected.score / 100)


def test_case_and_punctuation_are_no_errors():
    assert words_of(" 'Well,' he said\u2014it DOESN\u2019T matter.") == [
        "well",
        "he",
        "said",
        "it",
        "doesn't",
        "matter",
    ]
    assert words_of("你好。ok") == ["你", "好", "ok"]


def test_the_drop_of_a_transcription_is_the_rise_of_its_errors():
    pairs = [("One two three four.", "One two three four."), ("five six seven ate", "five six heaven ate")]
    scoring = scored(Transcription(), pairs, ["one two three four", "five six seven eight"])
    assert (scoring.score.float, scoring.score.quantized, scoring.drop.value) == (1 / 8, 2 / 8, 1 / 8)
    assert scoring.score.agreement == 7 / 8
    assert scoring.agreement.note == "1 of 2 texts are unchanged"
    assert [worst.change.text for worst in scoring.worst] == ['"seven" -> "heaven"']


def test_invented_words_count_against_the_agreement():
    assert scored(Transcription(), [("so", "so so so so")]).score.agreement == 1 / 4


@pytest.mark.parametrize("task", [Transcription(), Generation()])
def test_the_most_changed_text_comes_first(task):
    pairs = [("the cat sat down", "the cat sat up"), ("the cat sat", "the cat sat"), ("the cat sat", "")]
    scoring = scored(task, pairs)
    assert [worst.change.texts for worst in scoring.worst] == [pairs[2], pairs[0]]
    assert scoring.score.interval[0] < scoring.score.agreement < scoring.score.interval[1]


@pytest.mark.parametrize("task", [Transcription(), Generation()])
def test_empty_texts_measure_nothing(task):
    assert scored(task, [("", ""), ("", "")]).drop is None


def test_class_numbers_are_not_taken_for_texts():
    pairs = [("one", "one"), ("12", "13")]
    assert "a text for each sample" in scored(Generation(), pairs, [0, 1]).label_problem
    assert scored(Generation(), pairs, ["one", 12]).score.float == 1
