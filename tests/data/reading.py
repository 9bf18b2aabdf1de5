"""Small models' inputs, and ways to look at what is read for them."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from calibrant import Data
from calibrant.data import InputSpec, batches


def floats(name, *shape):
    return InputSpec(name, np.dtype("f"), shape)


def integers(name, *shape):
    return InputSpec(name, np.dtype("i8"), shape)


def token_inputs(*names):
    return [integers(name, "N", "T") for name in names]


X = [floats("x", "N", 4)]
TEXT = token_inputs("input_ids", "attention_mask")
PAIRS = token_inputs("input_ids", "attention_mask", "token_type_ids")
ROWS = np.arange(24, dtype="f").reshape(6, 4)


def tokenizer(special_tokens=False):
    vocabulary = {"?": 0, "a": 1, "b": 2, ",": 3, "é": 4, "[CLS]": 5, "[SEP]": 6}
    made = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    if not special_tokens:
        return made
    # Through JSON, which every version of the library reads.
    bert = {"type": "BertProcessing", "sep": ["[SEP]", 6], "cls": ["[CLS]", 5]}
    return Tokenizer.from_str(json.dumps(json.loads(made.to_str()) | {"post_processor": bert}))


def read(source, specs=X, **options):
    if specs[0].dtype == np.int64 and len(specs[0].shape) == 2:
        options.setdefault("tokenizer", tokenizer())
    return list(batches(Data(source, **options), specs))


def values(source, specs=X, **options):
    return [batch.feed[specs[0].name].tolist() for batch in read(source, specs, **options)]


def samples(source, specs=X, **options):
    return [sample for batch in read(source, specs, **options) for sample in batch.samples]


def texts(source, **options):
    return [sample.text for sample in samples(source, TEXT, **options)]


def labels(source, specs=X, **options):
    return [sample.label for sample in samples(source, specs, **options)]
