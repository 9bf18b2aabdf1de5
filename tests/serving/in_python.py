"""Runs where optimum is installed: prints what a library gives for a folder, as JSON."""

import json
import sys


def embed(folder, texts):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, backend="onnx")
    return [model.encode_query(texts).tolist(), model.encode_document(texts).tolist()]


def rerank(folder, pairs):
    import torch
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(folder, backend="onnx", activation_fn=torch.nn.Identity())
    feed = model.tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
    logits = ORTModelForSequenceClassification.from_pretrained(folder)(**feed).logits
    return [model.predict(pairs).tolist(), logits[:, 0].tolist()]


def generate(folder, ids):
    """The logits of each step, and the tokens."""
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM
    from transformers import AutoConfig

    kind = ORTModelForSeq2SeqLM if AutoConfig.from_pretrained(folder).is_encoder_decoder else ORTModelForCausalLM
    ids = torch.tensor(ids)
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    result = kind.from_pretrained(folder).generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return [torch.cat(result.logits).tolist(), result.sequences.tolist()]


print(json.dumps([globals()[job](*arguments) for job, *arguments in json.load(sys.stdin)]))
