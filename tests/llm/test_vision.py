"""Vision-language models: chats with images as people save them, and their logits against transformers'."""

import base64
import io
import json
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import calibrant
from calibrant import CalibrantError, Data
from calibrant.data.pictures import has_images, illustrated_chats
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.calls import HIDDEN
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from tests.llm.checkpoints import byte_level
from tests.llm.families import needs_converter

TEXT_MODEL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
TEXT_MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
ENCODER = {"hidden_size": 96, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 2}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
)


def picture(seed, size=(40, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def as_png(image):
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


def saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(*(0, 0.08) if parameter.ndim > 1 else (1, 0.1))
    model.save_pretrained(folder)
    return model


def small_vlm(folder):
    """Its encoder is larger than its language model."""
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 32}, do_image_splitting=False
    )
    processor = transformers.Idefics3Processor(images, byte_level("gpt2"), image_seq_len=16, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    vision = ENCODER | {"image_size": 32, "patch_size": 4}
    settings = {"image_token_id": processor.image_token_id, "pad_token_id": 0, "scale_factor": 2}
    text = TEXT_MODEL | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
    model = saved(transformers.Idefics3Config(text_config=text, vision_config=vision, **settings), folder)
    return model, dict(processor(text=["<s>a<image>the river"], images=[[picture(0)]], return_tensors="pt"))


def deep_stack(folder):
    """Qwen3-VL adds more of the image after its first decoder layers, and gives its tokens places in two directions."""
    text = TEXT_MODEL | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    vision = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
    }
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    tokens = {"image_token_id": 500, "video_token_id": 501, "vision_start_token_id": 502, "vision_end_token_id": 503}
    model = saved(transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens), folder)
    ids = torch.tensor([[5, 502, 500, 500, 500, 500, 503, 7, 8, 9]])
    images = {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return model, {"input_ids": ids, "mm_token_type_ids": (ids == 500).int(), **images}


@pytest.mark.parametrize("make", [small_vlm, deep_stack])
def test_layer_by_layer_gives_the_logits_of_transformers(make, tmp_path):
    whole, inputs = make(tmp_path)
    inputs.pop("attention_mask", None)
    model = CheckpointModel(CheckpointFiles(find_folder(tmp_path, checkpoint=True)).with_vision())
    images = {name: tensor.numpy() for name, tensor in inputs.items() if name != "input_ids"}
    for _ in range(2):  # the second time, the image's features are those that were kept
        ((state, context),) = model.enter([inputs["input_ids"].numpy()], model.files.read, [images])
        for index in range(model.depth):
            with model.loaded(index, model.files.read) as layer:
                state = layer.run(state, context)
        np.testing.assert_allclose(state[HIDDEN], whole(**inputs).logits, atol=1e-4)


@needs_converter
def test_images_calibrate_and_are_reported_on(convert, few_tokens, tmp_path):
    small_vlm(tmp_path / "model")
    (tmp_path / "photos").mkdir()
    for seed in range(24):
        picture(seed).save(tmp_path / "photos" / f"{seed}.png")
    options = {"template": convert(tmp_path / "model"), "target": "gguf", "weights": "q4_0"}
    result = calibrant.quantize(tmp_path / "model", tmp_path / "photos", **options)
    assert [each.name for each in result.comparison.outputs] == [
        "logits",
        "logits after images",
        "logits on Python code",
    ]
    given, generated = re.search(r"on ([\d,]+) tokens .*samples with images\), and ([\d,]+) that", str(result)).groups()
    assert (
        int(generated.replace(",", "")) < int(given.replace(",", "")) < 2000
    )  # the encoder's width would ask for 3,072
    assert "--mmproj" in str(result)

    held_out = {"eval_data": [picture(seed) for seed in range(50, 56)], **options}
    seeing, blind = (calibrant.quantize(tmp_path / "model", data, **held_out) for data in (tmp_path / "photos", None))
    assert seeing.comparison.outputs[1].kl_divergence < 0.9 * blind.comparison.outputs[1].kl_divergence


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts],
    }


ANSWER = {"role": "assistant", "content": "A cat."}
DATA_URL = "data:image/png;base64," + base64.b64encode(as_png(picture(1))).decode()
RECORDS = {
    "transformers": {"messages": [user({"type": "image", "path": "a.png"}, "What?"), ANSWER]},
    "OpenAI": {"messages": [user({"type": "image_url", "image_url": {"url": DATA_URL}}, "What?"), ANSWER]},
    "TRL": {"images": ["a.png"], "messages": [user({"type": "image", "text": None}, "What?"), ANSWER]},
    "LLaVA": {
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}],
    },
    "columns": {"image": "a.png", "question": "What?", "answer": "A cat."},
}


def check_is_the_cat(data):
    (found,) = illustrated_chats(data)
    turns = [(message["role"], message["content"]) for message in found.chat.messages]
    assert turns == [("user", user({"type": "image"}, "What?")["content"]), ("assistant", user("A cat.")["content"])]
    np.testing.assert_array_equal(found.images(), [picture(1)])


@pytest.mark.parametrize("form", RECORDS)
def test_each_form_of_a_chat_with_an_image_gives_the_same(form, tmp_path):
    picture(1).save(tmp_path / "a.png")
    (tmp_path / "chats.jsonl").write_text(json.dumps(RECORDS[form]) + "\n")
    check_is_the_cat(Data(tmp_path / "chats.jsonl"))


def test_a_parquet_file_holds_its_images(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = RECORDS["columns"] | {"image": {"bytes": as_png(picture(1)), "path": "elsewhere.png"}}
    parquet.write_table(arrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    check_is_the_cat(Data(tmp_path / "train.parquet"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "https://example.invalid/a.png"}, "Download it"),
        ({"image": "absent.png"}, "absent.png"),
        ({"image": "data:image/png;base64,AAAA"}, "cannot be read as an image"),
        ({"question": "<image> or <image>?"}, "places for 2"),
    ],
)
def test_an_image_that_cannot_be_had_is_named(changes, message):
    data = Data([RECORDS["columns"] | changes])
    assert has_images(data)
    with pytest.raises(CalibrantError, match=message):
        next(illustrated_chats(data)).images()
