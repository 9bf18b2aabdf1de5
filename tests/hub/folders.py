"""Tiny models in each layout."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = 200
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def make(folder, files):
    """A folder of files, each given as text or as a JSON document."""
    for name, content in files.items():
        file = Path(folder, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Path(folder)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def save_tokenizer(folder):
    """Each number below WORDS is a word. A pair is joined as BERT's is."""
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="1 $A 2", pair="1 $A 2 $B:1 2:1", special_tokens=[("1", 1), ("2", 2)]
    )
    tokenizer.save(str(Path(folder, "tokenizer.json")))


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(map(str, random.integers(3, WORDS, random.integers(4, 12)))) for _ in range(count)]


def chat_checkpoint(folder):
    """A Llama of one layer that reads bytes, with a chat template."""
    import torch
    import transformers

    special = ["<|im_start|>", "<|im_end|>"]
    vocabulary = {token: index for index, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    template = (
        "{% for message in messages %}<|im_start|>{{ message['role'] }} {{ message['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": special[0], "chat_template": template}
    settings |= dict.fromkeys(["eos_token", "pad_token", "unk_token"], special[1])
    make(folder, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": settings})
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SMALL | {"hidden_size": 64},
        num_key_value_heads=1,
        vocab_size=len(vocabulary),
        max_position_embeddings=128,
        bos_token_id=0,
        eos_token_id=1,
        initializer_range=0.1,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def embedding_checkpoint(folder, pooling=None, prompts=None):
    """A BERT of one layer, as sentence-transformers saves it."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=WORDS, initializer_range=0.2)).eval()
    model.save_pretrained(folder)
    save_named_tokenizer(folder, ["input_ids", "token_type_ids", "attention_mask"])
    steps = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(steps)
    ]
    files = {"modules.json": modules, "sentence_bert_config.json": {"max_seq_length": 64}}
    files["1_Pooling/config.json"] = {"word_embedding_dimension": SMALL["hidden_size"], **(pooling or {})}
    make(folder, files | {"config_sentence_transformers.json": {"prompts": prompts or {}}})
    return model


def two_tower_checkpoint(folder, family="CLIP"):
    """A CLIP or a Siglip of one layer on each side, for photos of 32 pixels."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = {"vocab_size": WORDS, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config=SMALL | tokens, vision_config=SMALL | {"image_size": 32, "patch_size": 8}
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(folder)
    save_named_tokenizer(folder, ["input_ids", "attention_mask"], padding="2")
    processor = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_normalize": True, "do_resize": True}
    make(folder, {"preprocessor_config.json": processor | {"do_rescale": True, "rescale_factor": 1 / 255}})
    return model


def save_named_tokenizer(folder, input_names, padding="199"):
    """With the config that transformers and transformers.js load it by."""
    save_tokenizer(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": padding, "model_input_names": input_names}
    make(folder, {"tokenizer_config.json": settings | {"model_max_length": 64}})


def save_photos(folder, count):
    """Blocks of colour, by their names."""
    from PIL import Image

    Path(folder).mkdir(exist_ok=True)
    names = [f"{index}.png" for index in range(count)]
    for index, name in enumerate(names):
        blocks = np.random.default_rng(index).integers(0, 256, (2, 2, 3), np.uint8)
        Image.fromarray(blocks).resize((32, 32), Image.NEAREST).save(Path(folder, name))
    return names
