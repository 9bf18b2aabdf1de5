"""Exports of tiny checkpoints, against transformers itself."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers

from calibrant import CalibrantError
from calibrant.backends.torch.pretrained.graphs import graphs_of
from calibrant.backends.torch.pretrained.loading import load_pretrained
from calibrant.backends.torch.pretrained.samples import samples_for
from calibrant.graph.jobs.folders import open_folder
from calibrant.hub import GraphRole, find_folder
from tests.hub.folders import SMALL, chat_checkpoint, make
from tests.support import normal, session


def saved(folder, model, processor=None):
    model.eval().save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return model


def bert(head="Model", **settings):
    return getattr(transformers, f"Bert{head}")(transformers.BertConfig(**SMALL, vocab_size=50, **settings))


def named_outputs(model, feed):
    return dict(zip([output.name for output in model.get_outputs()], model.run(None, feed), strict=True))


def test_a_language_model_generates_with_its_cache(tmp_path):
    model = chat_checkpoint(tmp_path)
    opened = open_folder(tmp_path)
    exported = session(opened.folder.graphs[GraphRole.MODEL])
    ids = np.array([[5, 90, 17, 200]])
    expected = model.generate(torch.tensor(ids), max_new_tokens=5, min_new_tokens=5, do_sample=False)[0, 4:].tolist()

    cache = {f"past_key_values.0.{part}": np.zeros((1, 1, 0, 32), "f") for part in ("key", "value")}
    generated = []
    for length in range(4, 9):
        positions = np.arange(length - ids.shape[1], length)[None]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, length), "i8"), "position_ids": positions}
        outputs = named_outputs(exported, feed | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        ids = outputs["logits"][:, -1:].argmax(-1)
        generated.append(ids.item())
    assert generated == expected
    assert opened.task == "language-modelling"


def test_both_steps_of_a_merged_decoder_are_the_models(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
        vocab_size=100,
        d_model=32,
        max_source_positions=50,
        init_std=0.2,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    saved(tmp_path, model, transformers.WhisperFeatureExtractor(chunk_length=1))
    folder = open_folder(tmp_path).folder
    features = normal(2, 80, 100)
    tokens = np.array([[1, 7, 9, 30, 31], [1, 8, 2, 40, 41]])
    with torch.no_grad():
        expected = model(torch.tensor(features), decoder_input_ids=torch.tensor(tokens)).logits.numpy()

    decoder = session(folder.graphs[GraphRole.DECODER_MERGED])
    (states,) = session(folder.graphs[GraphRole.ENCODER]).run(["last_hidden_state"], {"input_features": features})
    cache = {given.name: np.zeros((2, 2, 1, 16), "f") for given in decoder.get_inputs() if "past" in given.name}
    for start, end in ((0, 3), (3, 4), (4, 5)):
        feed = {"input_ids": tokens[:, start:end], "encoder_hidden_states": states, "use_cache_branch": [start > 0]}
        outputs = named_outputs(decoder, feed | cache)
        np.testing.assert_allclose(outputs["logits"], expected[:, start:end], atol=1e-4)
        renewed = [name for name in cache if start == 0 or ".decoder." in name]
        cache |= {name: outputs[name.replace("past_key_values", "present")] for name in renewed}

    weights = onnx.load(folder.graphs[GraphRole.DECODER_MERGED]).graph.initializer
    assert sum(list(weight.dims) == [32, 64] for weight in weights) == 1


def test_a_decoder_with_an_odd_head_size_takes_optimums_first_cache(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 3, "num_layers": 1, "d_ff": 64}
    model = saved(
        tmp_path,
        transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=101, decoder_start_token_id=0, **sizes)
        ),
    )
    folder = open_folder(tmp_path).folder
    decoder = session(folder.graphs[GraphRole.DECODER_MERGED])
    states = normal(1, 5, 32)
    tokens = np.array([[0, 7]])
    with torch.no_grad():
        expected = model(encoder_outputs=(torch.tensor(states),), decoder_input_ids=torch.tensor(tokens)).logits.numpy()

    given = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones((1, 5), "i8")}
    cache = {each.name: np.zeros((1, 3, 1, 32 // 3), "f") for each in decoder.get_inputs() if "past" in each.name}
    for step in range(2):
        outputs = named_outputs(
            decoder, given | cache | {"input_ids": tokens[:, [step]], "use_cache_branch": [step > 0]}
        )
        np.testing.assert_allclose(outputs["logits"], expected[:, [step]], atol=1e-4)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}


def shapes_of_samples(folder):
    found = find_folder(folder)
    samples = samples_for(load_pretrained(found)[0], found)
    return {name: {tuple(sample[name].shape[1:]) for sample in samples} for name in samples[0]}


def test_the_processor_decides_which_axes_are_free(tmp_path):
    resnet = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]))
    saved(tmp_path, resnet, transformers.ViTImageProcessorPil(size={"height": 24, "width": 32}))
    assert shapes_of_samples(tmp_path) == {"pixel_values": {(3, 24, 32)}}
    saved(tmp_path, resnet, transformers.DetrImageProcessorPil(size={"shortest_edge": 30, "longest_edge": 60}))
    assert shapes_of_samples(tmp_path) == {"pixel_values": {(3, 30, 40), (3, 34, 30), (3, 30, 30)}}


@pytest.mark.parametrize("has_mask", [False, True])
def test_sound_gets_a_mask_only_if_its_extractor_gives_one(tmp_path, has_mask):
    config = transformers.Wav2Vec2Config(**SMALL, conv_dim=[8], conv_kernel=[10], conv_stride=[10])
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)
    saved(tmp_path, transformers.Wav2Vec2ForCTC(config), extractor)
    shapes = shapes_of_samples(tmp_path)
    assert ("attention_mask" in shapes, len(shapes["input_values"])) == (has_mask, 3)


def test_sentence_transformers_gets_the_body_whatever_the_head(tmp_path):
    saved(tmp_path, bert("ForMaskedLM"))
    folder = find_folder(make(tmp_path, {"modules.json": [{"type": "sentence_transformers.models.Pooling"}]}))
    model, missing = load_pretrained(folder)
    graph = graphs_of(model, samples_for(model, folder))[GraphRole.MODEL]
    outputs = graph.module(**graph.samples[0])
    assert missing == ["pooler.dense.bias", "pooler.dense.weight"]
    assert list(outputs) == ["last_hidden_state"]
    assert outputs["last_hidden_state"].isfinite().all()


def edit_config(folder, **changes):
    make(folder, {"config.json": json.loads((folder / "config.json").read_text()) | changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, "lacks weights .* 'classifier.bias'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"architectures": ["pipeline"]}, "which transformers .* does not have"),
        ({"hidden_size": 64}, "could not be loaded"),
        ({"vocab_size": 10**10}, "asks for .* weights, but its files hold"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers = 10000000"),
    ],
)
def test_a_checkpoint_that_is_not_what_it_says_is_refused(tmp_path, changes, message):
    saved(tmp_path, bert())
    edit_config(tmp_path, **changes)
    with pytest.raises(CalibrantError, match=message):
        open_folder(tmp_path)


@pytest.mark.parametrize("architectures", [["OwnModel"], ["BertModel"], None])
def test_a_models_own_code_is_never_run(tmp_path, architectures):
    saved(tmp_path, bert())
    make(tmp_path, {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": f"own.{(architectures or ['OwnModel'])[0]}"}
    edit_config(tmp_path, model_type="own", architectures=architectures, auto_map=auto_map)
    with pytest.raises(CalibrantError, match="code"):
        open_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_export_that_is_wrong_at_another_size_is_refused(tmp_path, monkeypatch):
    def forward(self, input_ids, attention_mask, return_dict):
        states = self.embeddings.word_embeddings(input_ids) + attention_mask[..., None]
        return {"last_hidden_state": states * 2 if input_ids.shape[1] > 100 else states}

    saved(tmp_path / "model", bert(type_vocab_size=1))
    monkeypatch.setattr(transformers.BertModel, "forward", forward)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(CalibrantError, match=r"wrong where input_ids has the shape \(2, 140\)"):
        open_folder(tmp_path / "model")
    assert not list(tmp_path.glob("calibrant-*"))
