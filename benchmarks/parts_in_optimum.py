"""Runs in optimum's environment: generates with each folder that a JSON file names, and prints texts and times."""

import json
import statistics
import sys
import time
from pathlib import Path

import onnxruntime
import soundfile
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

THREADS = 2
LONGEST_TRANSLATION = 128
TIMED_SAMPLES = 8
TIMED_TOKENS = 24  # the same for every model, whatever it writes


def load(folder, hears):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    kind = ORTModelForSpeechSeq2Seq if hears else ORTModelForSeq2SeqLM
    return kind.from_pretrained(folder, session_options=options, use_merged=True)


def main(folders, samples):
    hears = samples[0].endswith(".flac")
    processor = AutoProcessor.from_pretrained(folders[0])
    models = [load(folder, hears) for folder in folders]
    if hears:
        inputs = [processor(soundfile.read(clip)[0], sampling_rate=16_000, return_tensors="pt") for clip in samples]
        settings = {"language": "en"}
    else:
        inputs = [processor(prompt, return_tensors="pt") for prompt in samples]
        settings = {"max_new_tokens": LONGEST_TRANSLATION}

    results = []
    for model in models:
        texts = [processor.decode(model.generate(**each, **settings)[0], skip_special_tokens=True) for each in inputs]
        results.append({"texts": [text.strip() for text in texts]})

    settings |= {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
    times = [[] for _ in models]
    for each in inputs[:TIMED_SAMPLES]:
        for model, taken in zip(models, times, strict=True):
            start = time.perf_counter()
            model.generate(**each, **settings)
            taken.append(time.perf_counter() - start)
    for result, taken in zip(results, times, strict=True):
        result["seconds"] = statistics.median(taken)
    print(json.dumps(results))


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_text()))
