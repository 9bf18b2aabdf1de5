"""Runs llama.cpp's converter for each line of JSON arguments, and answers with its exit status.

Importing PyTorch takes longer than a small model's conversion, so it is done once. The converter knows a byte-level
tokenizer only by a digest of a published one's tokens, and is told here that the tests' own splits as GPT-2's does.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import convert_hf_to_gguf
import transformers.models.auto.tokenization_auto  # noqa: F401
from conversion.base import TextModel

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"

for line in sys.stdin:
    log, *arguments = json.loads(line)
    if not os.fork():
        with Path(log).open("w") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        sys.argv[1:] = arguments
        try:
            convert_hf_to_gguf.main()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
