"""A chat model with int4 weights answers a question in onnxruntime-genai: python examples/generate.py MODEL DATA

MODEL is a float folder from onnxruntime-genai's builder, and DATA is a file of text or of chats:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm-genai -p fp32 -e cpu
    python examples/generate.py smollm-genai chats.jsonl
"""

import json
import sys

import onnxruntime_genai as genai

import calibrant

MOST_NEW_TOKENS = 30

result = calibrant.quantize(
    sys.argv[1], calibrant.Data(sys.argv[2], max_batches=32), weights="int4", output="chat-int4"
)
print(result)

model = genai.Model("chat-int4")
tokenizer = genai.Tokenizer(model)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(question), add_generation_prompt=True))

settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=len(prompt) + MOST_NEW_TOKENS, do_sample=False)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
answer = generator.get_sequence(0)[len(prompt) :]
print(tokenizer.decode(answer))
