"""Small random checkpoints with trained tokenizers, and the steps that write them into a container."""

import io
import json
import os
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.hub import find_folder
from calibrant.llm.shards import Shards

TEXT = (
    "The river's mouth isn't far: we'll walk 12345 steps, and THEY'RE 67 more.\n\n"
    "def count(items):\n    total =  10  # camelCase/snake_case\n\treturn total + len(items)...\r\n"
    "Größe, café, 東京 and 🙂 cost $1,000.50!/ "
)
TEMPLATE = "{% for message in messages %}<s>{{ message['role'] }}: {{ message['content'] }}</s>{% endfor %}"
VOCABULARY = 512
# Its last two decoder layers read the keys and values of the first two, and each gets an embedding of its own.
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}

# As in the tokenizer.json of Llama 3, Qwen2 and Mistral NeMo.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN2 = transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(kind):
    """Its merges are learned across words, so that another way of splitting gives other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama3", "tekken")))
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = only_bytes
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=4,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    patterns = {"llama3": LLAMA3, "llama3 with merges": LLAMA3, "qwen2": QWEN2, "tekken": TEKKEN}
    if kind in patterns:
        steps = [pre_tokenizers.Split(Regex(patterns[kind]), "isolated"), only_bytes]
    else:
        steps = {"gpt2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}[kind]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "llama3":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])

    # A word that no merge leads to, which only `ignore_merges` finds.
    described = json.loads(tokenizer.to_str())
    described["model"]["vocab"]["Ġsteps"] = tokenizer.get_vocab_size()
    backend = Tokenizer.from_str(json.dumps(described))
    backend.add_tokens(["<think>"])
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def sentencepiece_model(folder):
    """Trained as Llama 2's was, and converted by transformers."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.replace("東", "").splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def save_checkpoint(folder, model_type="llama", tokenizer="smollm", dtype=torch.float32, **settings):
    """Norms and biases are random too, and attention is sharp, so that a misplaced tensor changes the logits."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | settings)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.08)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        made = sentencepiece_model(folder) if tokenizer == "sentencepiece" else byte_level(tokenizer)
        made.chat_template = TEMPLATE
        made.save_pretrained(folder)
    model.to(dtype).save_pretrained(folder)
    return folder


def hide_llama_cpp(patch):
    """As on a machine without its programs and its converter."""
    folders = [each for each in os.get_exec_path() if not Path(each, "llama-results").exists()]
    patch.setenv("PATH", os.pathsep.join(folders))
    patch.delenv("LLAMA_CPP", raising=False)


def edit_json(file, change):
    document = json.loads(file.read_text(encoding="utf-8"))
    change(document)
    file.write_text(json.dumps(document), encoding="utf-8")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Checkpoint:
    """A `Source` that holds all its tensors."""

    def __init__(self, path):
        self.folder = find_folder(path, checkpoint=True)
        self.config = transformers.AutoConfig.from_pretrained(path)
        self.config_json = self.folder.config
        self.tensors = load_file(Path(path) / "model.safetensors")
        self.shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in self.tensors.items()}

    def read(self, name, rows=slice(None)):
        return self.tensors[name][rows]


def write(container, source, types, path):
    """Round each slot to its type, last first, and finish. Gives the values that the file should hold."""
    if isinstance(types, str):
        types = dict.fromkeys(container.slots, types)
    shards = Shards(path.with_name(f"{path.name}.parts"))
    rounded = {}
    for name in reversed(container.slots):
        if block_format := container.number_format(name, types[name]):
            matrix = round_blocks(source.read(name).astype(np.float32), block_format)
            container.store(shards, name, [matrix])
            rounded[name] = matrix.dequantize()
    container.finish(shards, types, path)
    return rounded


def logits_with(folder, replaced, ids, round_inputs=None):
    """The float model's logits in transformers, with some stored tensors replaced and perhaps each input rounded."""
    stored = load_file(folder / "model.safetensors")
    tensors = {name: torch.from_numpy(replaced.get(name, values).astype(np.float32)) for name, values in stored.items()}
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    for layer in model.modules():
        if round_inputs and isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, given: torch.from_numpy(round_inputs(given[0].numpy())))
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
