"""A chat model with int4 weights answers a question: python examples/generate.py TEXT_FILE [WINDOWS]"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from transformers import AutoModelForCausalLM, AutoTokenizer

import calibrant

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = np.array(tokenizer.backend_tokenizer.encode(Path(sys.argv[1]).read_text(encoding="utf-8")).ids)
windows = [
    {"input_ids": tokens[None, 256 * i : 256 * (i + 1)]} for i in range(int(sys.argv[2]) if sys.argv[2:] else 32)
]

result = calibrant.quantize(AutoModelForCausalLM.from_pretrained(name), windows, weights="int4")
result.save("chat.int4.onnx")
print(result)

session = onnxruntime.InferenceSession("chat.int4.onnx")
question = [{"role": "user", "content": "What is the capital of France?"}]
ids = tokenizer.encode(tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True))
start = len(ids)
while ids[-1] != tokenizer.eos_token_id and len(ids) < start + 30:
    ids.append(int(session.run(["logits"], {"input_ids": np.array([ids])})[0][0, -1].argmax()))
print(tokenizer.decode(ids[start:], skip_special_tokens=True))
