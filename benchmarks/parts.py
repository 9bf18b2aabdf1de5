"""Models of several parts, beside ONNX Runtime's dynamic quantization. optimum loads and runs every one of them."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.datasets import table
from benchmarks.environments import python_with
from benchmarks.measuring import print_table, process_cost, shown
from benchmarks.models import CACHE, DATA

# name: (a Hugging Face repository, optimum's task)
MODELS = {
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "whisper-base": ("openai/whisper-base", "automatic-speech-recognition-with-past"),
    "whisper-small": ("openai/whisper-small", "automatic-speech-recognition-with-past"),
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past"),
}
GRAPHS = ("encoder_model.onnx", "decoder_model_merged.onnx")
PROMPTS = 128
CLIPS = DATA / "librispeech"


def _run_with_optimum(*arguments):
    python = python_with("optimum", "optimum-onnx[onnxruntime]", "sentencepiece", "soundfile")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    command = [python, "-P", *map(str, arguments)]  # or datasets.py here would hide the package of that name
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def exported(name):
    """The float model's folder. optimum exports it on first use."""
    folder = CACHE / f"{name}-onnx"
    if not folder.exists():
        repository, task = MODELS[name]
        unfinished = folder.with_suffix(".unfinished")
        _run_with_optimum("-m", "optimum.exporters.onnx", "--model", repository, "--task", task, unfinished)
        unfinished.rename(folder)
    return folder


def prompts(part):
    """For "calibration" or "evaluation", which share no sentence."""
    tested = [row["sentence1"] for row in table("stsb/test.tsv")]
    others = [row["sentence1"] for row in table("stsb/dev.tsv") if row["sentence1"] not in tested]
    sentences = list(dict.fromkeys(tested if part == "evaluation" else others))
    return [f"translate English to German: {each}" for each in sentences[:: len(sentences) // PROMPTS][:PROMPTS]]


def ort_dynamic(source, output):
    """Per channel, and inside the merged decoder's If too. Its integer convolutions are slower than float."""
    from onnxruntime.quantization import quantize_dynamic

    from benchmarks.peers import saturates

    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.onnx"))
    options = {"op_types_to_quantize": ["MatMul", "Gather"], "per_channel": True, "reduce_range": saturates()}
    for graph in GRAPHS:
        quantize_dynamic(source / graph, output / graph, extra_options={"EnableSubgraph": True}, **options)


def _samples(name, scratch):
    """What to calibrate on, the clips or prompts to evaluate on, and their right texts if there are any."""
    if name.startswith("whisper"):
        rows = table("librispeech/evaluation/labels.tsv")
        clips = [str(CLIPS / "evaluation" / row["file"]) for row in rows]
        return CLIPS / "calibration", clips, [row["text"] for row in rows]
    calibration = scratch / "prompts.txt"
    calibration.write_text("\n".join(prompts("calibration")), encoding="utf-8")
    return calibration, prompts("evaluation"), None


def _word_error_rate(references, texts):
    import jiwer

    steps = [jiwer.SubstituteRegexes({"-": " "}), jiwer.ToLowerCase(), jiwer.RemovePunctuation()]
    plain = jiwer.Compose([*steps, jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
    return 100 * jiwer.wer(plain(references), plain(texts))


def _rows(name, scratch):
    import sacrebleu

    calibration, evaluation, references = _samples(name, scratch)
    folders = {"float": exported(name), "Calibrant": scratch / "ours", "ORT dynamic": scratch / "peer"}
    command = ["-m", "calibrant", "quantize", folders["float"], "--data", calibration, "--no-verify"]
    cost = process_cost(*command, "-o", folders["Calibrant"])
    ort_dynamic(folders["float"], folders["ORT dynamic"])

    request = scratch / "request.json"
    request.write_text(json.dumps({"folders": list(map(str, folders.values())), "samples": evaluation}))
    results = json.loads(_run_with_optimum(Path(__file__).with_name("parts_in_optimum.py"), request).splitlines()[-1])
    float_texts = results[0]["texts"]
    for (tool, folder), result in zip(folders.items(), results, strict=True):
        texts = result["texts"]
        changed = sum(text != float_text for text, float_text in zip(texts, float_texts, strict=True))
        yield [
            name,
            tool,
            shown(references and _word_error_rate(references, texts)),
            f"{changed} of {len(texts)}",
            shown(sacrebleu.corpus_chrf(texts, [float_texts]).score),
            shown(1000 * result["seconds"], 0),
            shown(sum((folder / graph).stat().st_size for graph in GRAPHS) / 1e6, 0),
            f"{cost.cpu_seconds:.0f} CPU s, {cost.peak_gb:.1f} GB" if tool == "Calibrant" else "",
        ]


def run(*names):
    def rows():
        for name in names or MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                yield from _rows(name, Path(scratch))

    header = ["model", "tool", "WER, %", "changed texts", "chrF against float", "ms for a text", "MB", "to quantize"]
    print_table("Models of several parts", header, rows())
