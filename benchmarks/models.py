"""The benchmark models, exported from Hugging Face to ONNX once and kept in a cache folder."""

import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("CALIBRANT_BENCHMARK_CACHE", Path.home() / ".cache/calibrant-benchmarks"))

DATA = Path(os.environ.get("CALIBRANT_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data"
SPEECH_SAMPLES = 64_000  # four seconds

# name: (a Hugging Face repository or a file in the outside data, task)
MODELS = {
    "resnet50": ("microsoft/resnet-50", "imagenet"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "stsb"),
    "vit": ("google/vit-base-patch16-224", "imagenet"),
    "gpt2": ("openai-community/gpt2", "wikitext"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "wikitext"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "stsb"),
    "t5": ("google-t5/t5-small", "stsb"),
    "dinov2": ("facebook/dinov2-small", "image-tokens"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "speech"),
    "whisper": ("openai/whisper-tiny", "speech-features"),
    "yolov5n": ("yolov5n_fp16.onnx", "detection"),
    "efficientnet": ("efficientnet_lite0.onnx", "imagenet"),
    "basic-pitch": ("basic_pitch.onnx", "notes"),
    "faces": ("mobilenetv3_faces_fused.onnx", "face-maps"),
}


def onnx_path(name):
    """The float model, exported in another process on first use so that it costs this one no memory."""
    source = MODELS[name][0]
    if source.endswith(".onnx") and name != "yolov5n":
        return DATA / "onnx_models" / source
    path = CACHE / f"{name}-{MODELS[name][1]}.onnx"
    if not path.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.models", name, path], check=True, stdout=sys.stderr)
    return path


def _widen(name, path):
    """YOLOv5n comes in float16, which the CPU runs slowly and the peers do not take."""
    import onnx
    from onnx import TensorProto, numpy_helper

    model = onnx.load(DATA / "onnx_models" / MODELS[name][0])
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f"), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in [*model.graph.input, *model.graph.output]:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    del model.graph.value_info[:]
    onnx.save(model, path)


def _export(name, path):
    import torch
    import transformers

    repository, task = MODELS[name]

    class Wrapper(torch.nn.Module):
        def __init__(self, loader):
            super().__init__()
            options = {"attn_implementation": "eager"} if name == "t5" else {}  # its default does not export
            self.model = loader.from_pretrained(repository, dtype=torch.float32, **options)

    class Classifier(Wrapper):
        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).logits

    class ImageTokens(Wrapper):
        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).last_hidden_state

    class Letters(Wrapper):
        def forward(self, input_values):
            return self.model(input_values=input_values).logits

    class SpeechEncoder(Wrapper):
        def forward(self, input_features):
            return self.model.encoder(input_features=input_features).last_hidden_state

    class Sentiment(Wrapper):
        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    class MeanPooled(Wrapper):
        def forward(self, input_ids, attention_mask):
            encoder = self.model.encoder if self.model.config.is_encoder_decoder else self.model
            states = encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
            mask = attention_mask.unsqueeze(-1).float()
            return (states * mask).sum(1) / mask.sum(1)

    class Decoder(Wrapper):
        def forward(self, input_ids):
            return self.model(input_ids=input_ids, use_cache=False).logits

    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
    image = {"pixel_values": torch.randn(2, 3, 224, 224)}
    spectrogram = {"input_features": torch.randn(2, 80, 3000)}
    ids = {"input_ids": torch.randint(5, 1000, (2, 16))}
    text = ids | {"attention_mask": torch.ones(2, 16, dtype=torch.int64)}
    wrapper, loader, inputs, output = {
        "imagenet": (Classifier, transformers.AutoModelForImageClassification, image, "logits"),
        "image-tokens": (ImageTokens, transformers.AutoModel, image, "last_hidden_state"),
        "speech": (Letters, transformers.AutoModelForCTC, {"input_values": torch.randn(2, SPEECH_SAMPLES)}, "logits"),
        "speech-features": (SpeechEncoder, transformers.AutoModel, spectrogram, "last_hidden_state"),
        "sst2": (Sentiment, transformers.AutoModelForSequenceClassification, text, "logits"),
        "stsb": (MeanPooled, transformers.AutoModel, text, "features"),
        "wikitext": (Decoder, transformers.AutoModelForCausalLM, ids, "logits"),
    }[task]
    axes = {0: batch, 1: length} if "input_ids" in inputs else {0: batch}
    program = torch.onnx.export(
        wrapper(loader).eval(),
        kwargs=inputs,
        dynamic_shapes=dict.fromkeys(inputs, axes),
        output_names=[output],
        verbose=False,
    )
    program.save(path, external_data=False)


if __name__ == "__main__":
    model_name, final = sys.argv[1], Path(sys.argv[2])
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = final.with_suffix(".partial")
    if model_name == "yolov5n":
        _widen(model_name, partial)
    else:
        _export(model_name, partial)
    partial.rename(final)
