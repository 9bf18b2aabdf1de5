"""An output is made to be published. A marker in every input must be in no byte of it."""

import json
import re
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import calibrant
from calibrant import CalibrantError
from calibrant.hub.companions import companions_in
from tests.hub.folders import SMALL, WORDS, contents, make, save_tokenizer, sentences
from tests.llm.checkpoints import edit_json, save_checkpoint
from tests.support import cnn, feeds

MARKER = "acme"
HOME = Path(f"{MARKER}_home")
MIT = "Permission is hereby granted, free of charge. The software is provided without warranty of any kind."
NEIGHBOURS = ["LICENSE_PLATES.csv", "LICENSE_PLATES.txt", "LICENSE.key", "NOTICE_to_staff.md", "train.jsonl", ".env"]


@pytest.fixture(autouse=True)
def in_a_private_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HOME.mkdir()


def with_secrets(folder):
    make(
        folder, dict.fromkeys(NEIGHBOURS, MARKER) | {"README.md": f"---\nlicense: mit\nowner: {MARKER}\n---\n{MARKER}"}
    )
    edit_json(folder / "config.json", lambda config: config.update(_name_or_path=str(HOME.absolute())))
    return folder.absolute()


def photos():
    random = np.random.default_rng(0)
    for index in range(48):
        file = HOME / "photos" / f"{MARKER}_class{index % 2}" / f"{MARKER}_{index}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8)).save(file)
    return ["--data", (HOME / "photos").absolute(), "--mean", 0, "--std", 1]


def texts():
    rows = "".join(f"{MARKER} {text},{MARKER}{index % 3}\n" for index, text in enumerate(sentences(200)))
    return ["--data", make(HOME, {f"{MARKER}.csv": "text,label\n" + rows}).absolute() / f"{MARKER}.csv"]


def onnx_file():
    onnx.save(cnn(), HOME / f"{MARKER}.onnx")
    return [HOME / f"{MARKER}.onnx", *photos(), "-o", "public/model.onnx"]


def onnx_folder():
    folder = make(HOME / f"{MARKER}_model", {"config.json": {}})
    onnx.save(cnn(), folder / "model.onnx")
    return [with_secrets(folder), *photos(), "-o", "public"]


def tflite_file():
    pytest.importorskip("ai_edge_litert")
    from tests.backends.litert.building import classifier

    return [classifier().save(HOME, f"{MARKER}.tflite"), *photos(), "-o", "public/model.tflite"]


def pretrained(kind, **settings):
    import transformers

    folder = HOME / f"{MARKER}_model"
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(vocab_size=WORDS, **settings)).save_pretrained(folder)
    save_tokenizer(folder)
    make(folder, {"tokenizer_config.json": {"tokenizer_file": str(HOME.absolute() / "tokenizer.json")}})
    return [with_secrets(folder), *texts(), "-o", "public"]


def classifier_checkpoint():
    return pretrained("BertForSequenceClassification", **SMALL)


def encoder_and_decoder():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return [*pretrained("T5ForConditionalGeneration", **sizes), "--max-batches", 4]


def language_model():
    folder = save_checkpoint(HOME / f"{MARKER}_model", hidden_size=64, intermediate_size=64, max_position_embeddings=64)
    return [with_secrets(folder), *texts()]


def gguf_file():
    return [*language_model(), "--weights", "q8_0", "-o", "public/model.gguf"]


def compressed_folder():
    return [*language_model(), "--target", "compressed-tensors", "-o", "public"]


@pytest.mark.parametrize(
    "job",
    [onnx_file, onnx_folder, tflite_file, classifier_checkpoint, encoder_and_decoder, gguf_file, compressed_folder],
)
def test_no_output_holds_anything_of_the_users(job, cli, tmp_path):
    run = cli("quantize", *job())
    assert MARKER in run.out  # the user's own terminal does name the data
    written = contents(Path("public"))
    assert written
    for name, content in written.items():
        for secret in (MARKER, tmp_path.name, str(Path(calibrant.__file__).parent)):
            assert secret.encode() not in name.encode() + content, (name, secret)


def test_an_exported_module_holds_no_path_of_its_code():
    import torch

    result = calibrant.quantize(torch.nn.Sequential(torch.nn.Linear(8, 8)), [feed["x"] for feed in feeds(4, 8)])
    assert b".py" not in result.save("model.onnx").read_bytes()


def test_the_licence_goes_along_under_any_of_its_names():
    licences = ["LICENSE", "license.txt", "LICENCE.md", "LICENSE-MODEL", "MODEL_LICENSE", "NOTICE", "USE_POLICY.md"]
    by_their_text = ["LICENSE-MIT", "LICENSE.APACHE2", "LICENSE_gemma.txt"]
    files = dict.fromkeys([*licences, *NEIGHBOURS], "") | dict.fromkeys([*by_their_text, "LICENSE.key"], MIT)
    assert {file.name for file in companions_in(make("model", files))} == {*licences, *by_their_text}


def test_every_file_that_transformers_tokenizers_read_goes_along():
    import transformers

    names = set()
    for file in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"VOCAB_FILES_NAMES[^=\n]*= *\{(.*?)\}", file.read_text("utf-8"), re.DOTALL):
            names.update(re.findall(r':\s*"([^"]+)"', table))
    assert len(names) > 15
    assert {file.name for file in companions_in(make("model", dict.fromkeys(names, "")))} == names


@pytest.mark.parametrize("written", ["license:\n- mit\n- other", "license: [mit, other]  # both", 'license: "mit"\r'])
def test_the_card_has_the_licence_however_it_was_written(written):
    import yaml

    folder = make("model", {"config.json": {}, "README.md": f"---\n{written}\n---\n"})
    onnx.save(cnn(), folder / "model.onnx")
    calibrant.quantize(folder, activations="none", output="public")
    front_matter = Path("public/README.md").read_text("utf-8").split("---")[1]
    assert yaml.safe_load(front_matter)["license"] == yaml.safe_load(written)["license"]


@pytest.mark.parametrize("name", ["NOTICE", "vocab.txt", "chat_template.jinja"])
@pytest.mark.parametrize("output", ["public", "public.gguf"])
def test_a_link_out_of_the_models_folder_is_refused(name, output):
    folder = save_checkpoint(Path("model"), hidden_size=64, intermediate_size=64)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(make(HOME, {"notes": MARKER}).absolute() / "notes")
    with pytest.raises(CalibrantError, match=f"{name} is a link"):
        calibrant.quantize(folder, output=output)


def test_an_output_keeps_the_permissions_of_what_it_replaces():
    folder = make("model", {"config.json": json.dumps({})})
    onnx.save(cnn(), folder / "model.onnx")
    Path("private").mkdir(0o700)
    Path("private.onnx").touch(0o600)
    result = calibrant.quantize(folder, activations="none")
    modes = [stat.S_IMODE(Path(result.save(path)).stat().st_mode) for path in ("private", "private.onnx")]
    assert modes == [0o700, 0o600]


def test_paths_in_a_graphs_metadata_lose_their_folders():
    kept = {"names": "{0: '/m/09x0r', 1: 'AC/DC/x'}", "docs": "https://docs.example.org/a/b/c"}
    noted = {"description": "trained on /home/al/secret/data.yaml", "args": r"{'data': 'C:\\Users\\al\\data.yaml'}"}
    model = cnn()
    onnx.helper.set_model_props(model, kept | noted)
    written = {entry.key: entry.value for entry in calibrant.quantize(model, activations="none").model.metadata_props}
    assert written == kept | {"description": "trained on data.yaml", "args": "{'data': 'data.yaml'}"}


def test_configs_lose_credentials_and_paths():
    kept = {"eos_token": "</s>", "id2label": {"0": "/a/b/c"}, "vocab_file": "vocab.txt"}
    private = {"token": "hf_x", "use_auth_token": "hf_x", "cache_dir": "cache", "tower": "/home/al/clip"}
    folder = make("model", dict.fromkeys(("config.json", "tokenizer_config.json"), kept | private))
    onnx.save(cnn(), folder / "model.onnx")
    calibrant.quantize(folder, activations="none", output="out")
    assert [json.loads(file.read_text()) for file in Path("out").glob("*config.json")] == [kept] * 2
