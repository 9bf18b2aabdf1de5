"""Copies and near copies of a sample count once."""

import numpy as np
import pytest

import calibrant
from calibrant.evaluate.likeness import Likeness
from tests.evaluate.tasks.judging import noisy
from tests.support import cnn, normal


def distinct(**feed):
    likeness = Likeness()
    likeness.add(feed, len(next(iter(feed.values()))))
    return len(set(likeness.identities()))


@pytest.mark.parametrize("scenes", [1, 4, 20])
def test_frames_of_a_still_camera_count_once_for_each_scene(scenes):
    frames = np.repeat(normal(scenes, 3, 16, 16), 40 // scenes, axis=0)
    assert distinct(x=noisy(frames, 0.01)) == scenes
    assert distinct(x=noisy(frames, 0.5)) == 40


def test_what_only_looks_alike_counts_each():
    one_large_column = normal(40, 100) * np.float32([1e6] + [1] * 99)
    assert distinct(x=one_large_column) == 40
    assert distinct(x=normal(40, 2)) == 40
    assert distinct(x=np.ones((40, 3, 16, 16), np.float32), question=np.arange(40)) == 40
    tokens = np.tile(np.arange(100), (40, 1))
    tokens[:, -1] = np.arange(40)
    assert distinct(input_ids=tokens) == 40


def test_near_copies_earn_neither_a_verdict_nor_a_budget():
    frames = noisy(np.repeat(normal(4, 3, 12, 12), 40, axis=0), 0.005)
    result = calibrant.quantize(cnn(), [frame[None] for frame in frames], min_sqnr=15)
    assert (result.comparison.verdict, result.budget_met) == ("inconclusive", False)
    assert "differ from each other" in result.to_dict()["next"]
