"""DistilBERT from `transformers` to an int8 ONNX file: python examples/sentiment.py SENTENCES"""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import calibrant

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
data = calibrant.Data(sys.argv[1], tokenizer=AutoTokenizer.from_pretrained(name), max_batches=18)
result = calibrant.quantize(AutoModelForSequenceClassification.from_pretrained(name), data)
result.save("sentiment.int8.onnx")
print(result)
