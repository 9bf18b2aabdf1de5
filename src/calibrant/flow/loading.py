"""The line with which a user loads a result."""

from __future__ import annotations

import json
import shlex
from pathlib import PurePath

from calibrant.hub import GraphRole, Layout, ModelFolder

# For a file of each target. Python takes {text}, and a shell {word}.
_BY_TARGET = {
    "onnxruntime": "onnxruntime.InferenceSession({text})",
    "openvino": "openvino.compile_model({text})",
    "tensorrt": "trtexec --onnx={word} --stronglyTyped",
    "litert": "ai_edge_litert.interpreter.Interpreter({text})",
    "gguf": "llama-cli -m {word}",
}
# optimum's class for each ending of an architecture's name. Those that it names alike are not listed.
_OPTIMUM_CLASSES = {"LMHeadModel": "CausalLM", "Model": "FeatureExtraction"}
_NAMED_ALIKE = (
    *("AudioClassification", "CausalLM", "CTC", "ImageClassification", "MaskedLM", "MultipleChoice"),
    *("QuestionAnswering", "SemanticSegmentation", "SequenceClassification", "TokenClassification"),
)


def how_to_load(path: PurePath, target: str, folder: ModelFolder | None, loader: str | None = None) -> str | None:
    """None if no one line does it.

    Args:
        path: Where the result is saved.
        target: Its runtime.
        folder: The float model's, if the result is a folder of ONNX graphs.
        loader: The line, with {text} for the path, where it depends on the model.
    """
    template = _for_folder(folder) if folder and target == "onnxruntime" else loader
    if template is None and folder and GraphRole.MODEL in folder.graphs:
        path = path / folder.place(GraphRole.MODEL)
    template = template or _BY_TARGET.get(target)
    if template is None:
        return None
    return template.format(text=json.dumps(str(path), ensure_ascii=False), word=shlex.quote(str(path)))


def _for_folder(folder: ModelFolder) -> str | None:
    if folder.layout is Layout.GENAI:
        return "onnxruntime_genai.Model({text})"
    if folder.pools_tokens:
        return 'sentence_transformers.SentenceTransformer({text}, backend="onnx")'
    kind = _optimum_kind(folder)
    return f"optimum.onnxruntime.ORTModelFor{kind}.from_pretrained({{text}})" if kind else None


def _optimum_kind(folder: ModelFolder) -> str | None:
    if folder.is_seq2seq:
        if folder.config.get("model_type") == "vision-encoder-decoder":
            return "Vision2Seq"
        hears = "num_mel_bins" in folder.config or "Speech" in folder.head or "Moonshine" in folder.head
        return "SpeechSeq2Seq" if hears else "Seq2SeqLM"
    if "vocab_size" not in folder.config and not folder.head.endswith(_NAMED_ALIKE):
        return None  # optimum's class for features takes only text
    kinds = {**{f"For{kind}": kind for kind in _NAMED_ALIKE}, **_OPTIMUM_CLASSES}
    return next((kind for ending, kind in kinds.items() if folder.head.endswith(ending)), None)
