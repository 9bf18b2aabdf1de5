"""The benchmark models, exported from Hugging Face to ONNX once and kept in a cache folder."""

import os
import sys
from pathlib import Path

CACHE = Path(os.environ.get("CALIBRANT_BENCHMARK_CACHE", Path.home() / ".cache/calibrant-benchmarks"))

# name: (repository, task)
MODELS = {
    "resnet50": ("microsoft/resnet-50", "imagenet"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "stsb"),
    "vit": ("google/vit-base-patch16-224", "imagenet"),
    "gpt2": ("openai-community/gpt2", "wikitext"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "wikitext"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "stsb"),
    "dinov2": ("facebook/dinov2-small", "image-features"),
}


def onnx_path(name):
    """The float model, exported in another process on first use so that it costs this one no memory."""
    import subprocess

    path = CACHE / f"{name}.onnx"
    if not path.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.models", name], check=True, stdout=sys.stderr)
    return path


def _export(name):
    import torch
    import transformers

    repository, task = MODELS[name]

    class Wrapper(torch.nn.Module):
        def __init__(self, loader):
            super().__init__()
            self.model = loader.from_pretrained(repository, dtype=torch.float32)

    class Classifier(Wrapper):
        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).logits

    class ImageFeatures(Wrapper):
        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).pooler_output

    class Sentiment(Wrapper):
        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    class MeanPooled(Wrapper):
        def forward(self, input_ids, attention_mask):
            states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
            mask = attention_mask.unsqueeze(-1).float()
            return (states * mask).sum(1) / mask.sum(1)

    class Decoder(Wrapper):
        def forward(self, input_ids):
            return self.model(input_ids=input_ids, use_cache=False).logits

    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
    image = {"pixel_values": torch.randn(2, 3, 224, 224)}
    ids = {"input_ids": torch.randint(5, 1000, (2, 16))}
    text = ids | {"attention_mask": torch.ones(2, 16, dtype=torch.int64)}
    wrapper, loader, inputs, output = {
        "imagenet": (Classifier, transformers.AutoModelForImageClassification, image, "logits"),
        "image-features": (ImageFeatures, transformers.AutoModel, image, "features"),
        "sst2": (Sentiment, transformers.AutoModelForSequenceClassification, text, "logits"),
        "stsb": (MeanPooled, transformers.AutoModel, text, "features"),
        "wikitext": (Decoder, transformers.AutoModelForCausalLM, ids, "logits"),
    }[task]
    axes = {0: batch} if inputs is image else {0: batch, 1: length}
    program = torch.onnx.export(
        wrapper(loader).eval(),
        kwargs=inputs,
        dynamic_shapes=dict.fromkeys(inputs, axes),
        output_names=[output],
        verbose=False,
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = CACHE / f"{name}.partial"
    program.save(partial, external_data=False)
    partial.rename(CACHE / f"{name}.onnx")


if __name__ == "__main__":
    _export(sys.argv[1])
