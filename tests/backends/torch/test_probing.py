import warnings
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from calibrant import CalibrantError, Data
from calibrant.backends.torch.probing import find_caller
from calibrant.data import batches
from tests.torch.modules import INPUTS

X = INPUTS[:8]
OTHER = INPUTS[8:16]
LABELS = torch.arange(8) % 3
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class State:
    position: torch.Tensor
    mode: str


def module_of(function):
    module = nn.Identity()
    module.forward = function
    return module


def called(function, *data):
    """The inputs' names, what the function returns for the last batch, and all that was said."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        caller, data = find_caller(module_of(function), Data(data))
    *_, batch = batches(caller.flat_data(data), caller.specs)
    result = caller.call(caller.inputs(batch.feed), "the batch")
    return list(batch.feed), result, " ".join(str(warning.message) for warning in caught)


def with_loss(x, labels=None):
    return x if labels is None else (nn.functional.cross_entropy(x, labels), x)


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (lambda x: x + 0, [X, LABELS]),
        (lambda x: x, {"x": X, "labels": LABELS}),
        (lambda x: x, {"image": X, "label": LABELS}),
        (lambda x: x, ({"x": X}, LABELS)),
        (lambda x: x + 0, (X, OTHER)),
        (lambda x, features=False: (x, x) if features else x + 0, (X, LABELS)),
        (lambda x, features=False: (x, x) if features else x + 0, (X, torch.tensor([1]))),
        (with_loss, (X, LABELS)),
        (with_loss, {"x": X, "labels": LABELS}),
        (lambda x, **rest: with_loss(x, rest.get("labels")), {"x": X, "labels": LABELS}),
        (lambda batch: batch["x"], {"x": X, "label": LABELS}),
    ],
)
def test_a_label_is_no_input(function, batch):
    names, result, said = called(function, batch)
    assert len(names) == 1 and torch.equal(result, X) and not said


@pytest.mark.parametrize(
    ("function", "batch", "expected"),
    [
        (lambda x, target: x + target, {"x": X, "target": OTHER}, X + OTHER),
        (lambda x, labels: x[labels], (X, LABELS), X[LABELS]),
        (lambda x, mask=None: x if mask is None else x * mask, (X, OTHER > 0), X * (OTHER > 0)),
        (lambda x, **rest: x * rest.get("mask", 1), {"x": X, "mask": torch.ones(8, 1)}, X),
        (lambda **rest: rest["a"] - rest["b"], {"b": OTHER, "a": X}, X - OTHER),
        (lambda batch: batch["a"] - batch["b"], {"a": X, "b": OTHER}, X - OTHER),
        (lambda xs: torch.cat(xs), [X, OTHER], INPUTS[:16]),
        (lambda xs: torch.cat(xs), [[X, OTHER], LABELS], INPUTS[:16]),
        (lambda x, more: x + more["a"][1], (X, {"a": [X, OTHER]}), X + OTHER),
        (lambda first, x: x - first["a"], ({"a": OTHER}, X), X - OTHER),
        (lambda x, pair: pair.left - pair.right, {"x": X, "pair": Pair(X, OTHER)}, X - OTHER),
        (lambda x, state: getattr(x - state.position, state.mode)(1), (X, State(OTHER, "sum")), (X - OTHER).sum(1)),
        (lambda x, count, name, nothing: getattr(x[:count], name)(nothing or 0), (X, 3, "sum", None), X[:3].sum(0)),
        (lambda x, sizes: x.view(sizes), (X, [4, 64]), X.view(4, 64)),
        (lambda x, flag=False: -x if flag is True else x, (X, True), -X),
        (lambda ids: ids.sum(1), {"ids": [[1, 2], [3, 4]]}, torch.tensor([3, 7])),
    ],
)
def test_arguments_reach_forward_as_they_were_given(function, batch, expected):
    names, result, said = called(function, batch)
    assert torch.equal(result, expected) and not said
    assert "mask" in names or "mask" not in getattr(batch, "keys", list)()


@pytest.mark.parametrize(
    ("function", "batch", "inputs", "named"),
    [
        (lambda x, steps=None: x if steps is None else x + steps[:, None], (X, LABELS), ["x", "steps"], "'steps'"),
        (lambda x, target=None: x if target is None else x + target, {"x": X, "target": X}, ["x", "target"], "target"),
        (lambda x, mask=None: x if mask is None else x * mask, (X, LABELS), ["x"], "'mask'"),
        (lambda x, mask=None: x, {"x": X, "masks": X, "id": ["a"] * 8}, ["x"], "'masks', 'id'"),
        (lambda x, **rest: x + 1, {"x": X, "index": LABELS, "id": ["a"] * 8}, ["x"], "'index', 'id'"),
        (lambda *inputs: inputs[0], (X, LABELS), ["input_0"], "Value 2"),
        (lambda x: x + 1, (X, LABELS, LABELS), ["x"], "Value 3"),
        (lambda xs: xs[0] + xs[1], [X, OTHER], ["xs_0", "xs_1"], "whole batch as a list"),
    ],
)
def test_a_guess_that_could_be_wrong_is_named(function, batch, inputs, named):
    names, _, said = called(function, batch)
    assert names == inputs and named in said


def test_plain_values_may_differ_between_batches():
    _, result, _ = called(lambda x, count, name: getattr(x[:count], name)(0), (X, 3, "sum"), (X, 5, "mean"))
    assert torch.equal(result, X[:5].mean(0))


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (lambda x, mask=None: x, [{"x": X}, {"x": X, "mask": X}], "batch 1 has the entry 'mask'"),
        (lambda x, mask=None: x, [{"x": X, "mask": X}, {"x": X}], "batch 1 lacks the input 'mask'"),
        (lambda x, mask=None: x, [{"x": X, "mask": None}, {"x": X, "mask": X}], "batch 1: 'mask'"),
        (lambda x, mask=None: x, [(X,), (X, X)], "batch 1 has"),
        (lambda xs: torch.cat(xs), [([X, X],), ([X, X, X],)], "xs_2"),
        (lambda x, y, z: x, [(X, X)], "holds 2 values"),
        (lambda x, z: x, [{"a": X, "b": X}], "Rename the keys"),
        (lambda x: {}[x.ndim], [X], "fails on batch 0.*KeyError"),
    ],
)
def test_batches_that_do_not_fit_are_refused(function, data, message):
    with pytest.raises(CalibrantError, match=message):
        called(function, *data)


@pytest.mark.parametrize("batch", [(X, OTHER, LABELS), {"x": X, "target": OTHER, "labels": LABELS}])
def test_labels_stay_with_their_samples(batch):
    caller, data = find_caller(module_of(lambda x, target: x + target), Data([batch]))
    (read,) = batches(caller.flat_data(data), caller.specs)
    assert [sample.label for sample in read.samples] == LABELS.tolist()


def test_random_numbers_do_not_make_a_label_look_like_an_input():
    names, _, said = called(lambda x, labels=None: x + torch.randn_like(x), {"x": X, "labels": LABELS})
    assert names == ["x"] and not said
