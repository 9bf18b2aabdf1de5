import errno
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from calibrant import CalibrantError
from calibrant.hub import Layout, ModelFolder, check_output_folder, find_folder, model_card, write_folder
from tests.hub.folders import contents, make

COMPANIONS = {
    "config.json": {},
    "tokenizer.json": {},
    "LICENSE": "terms",
    "modules.json": [{"path": "1_Dense"}],
    "1_Dense/config.json": {},
    "1_Dense/model.safetensors": "a head",
}
LEFT_BEHIND = ["onnx/model.onnx", "onnx/model.onnx_data", "model.safetensors", "customers.txt", "train.json", "own.py"]


@pytest.fixture
def source(tmp_path):
    return find_folder(make(tmp_path / "float", COMPANIONS | dict.fromkeys(LEFT_BEHIND, "float")))


def write(path, source, name="model.onnx"):
    with write_folder(path, source, "card") as staged:
        (staged / name).write_text("quantized")
    return path


def test_configs_go_with_the_model_and_weights_and_data_do_not(tmp_path, source):
    written = contents(write(tmp_path / "new/out", source))
    assert set(written) == {*COMPANIONS, "model.onnx", "README.md", "calibrant.json"}
    assert all(written[name] == (source.path / name).read_bytes() for name in COMPANIONS)


def test_transformers_js_is_not_sent_to_files_that_are_gone(tmp_path, source):
    settings = {"dtype": "q4", "use_external_data_format": True, "kv_cache_dtype": "float32"}
    make(source.path, {"config.json": {"model_type": "bert", "transformers.js_config": settings}})
    config = json.loads((write(tmp_path / "out", source) / "config.json").read_text())
    assert config == {"model_type": "bert", "transformers.js_config": {"dtype": "fp32", "kv_cache_dtype": "float32"}}


def test_an_earlier_output_is_replaced_whole(tmp_path, source):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", source, "first.onnx")
    write(tmp_path / "out", source, "second.onnx")
    assert [file.name for file in tmp_path.glob("out/*.onnx")] == ["second.onnx"]
    assert {entry.name for entry in tmp_path.iterdir()} == {"float", "out"}


def test_an_output_of_the_first_format_is_still_replaced(tmp_path, source):
    shutil.copytree(Path(__file__).parents[1] / "released/v1.folder", tmp_path / "out")
    assert contents(write(tmp_path / "out", source))["README.md"] == b"card"


@pytest.mark.parametrize("is_earlier_output", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "README.md", "deep/down/.hidden", "calibrant.json"])
def test_a_users_file_is_never_lost(tmp_path, source, name, is_earlier_output):
    if is_earlier_output:
        write(tmp_path / "out", source)
    before = contents(make(tmp_path / "out", {name: {"mine": 1}}))
    with pytest.raises(CalibrantError, match="Nothing was replaced"):
        write(tmp_path / "out", source)
    assert contents(tmp_path / "out") == before


def test_a_file_that_appears_during_the_work_is_kept(tmp_path, source):
    with pytest.raises(CalibrantError, match="late"), write_folder(tmp_path / "out", source, ""):
        make(tmp_path / "out", {"late.txt": "mine"})
    assert contents(tmp_path / "out") == {"late.txt": b"mine"}


def test_other_things_in_the_way_are_refused(tmp_path, source, monkeypatch):
    quantized = find_folder(write(tmp_path / "out", source))
    with pytest.raises(CalibrantError, match="would overwrite the input"):
        check_output_folder(tmp_path / "float/../out", quantized)
    with pytest.raises(CalibrantError, match="is a file"):
        check_output_folder(source.path / "LICENSE")
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(CalibrantError, match="is in use"):
        check_output_folder(".")


def test_a_link_to_a_folder_stays_a_link(tmp_path, source):
    (tmp_path / "link").symlink_to(write(tmp_path / "out", source))
    write(tmp_path / "link", source, "second.onnx")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "out/second.onnx").exists()


@pytest.mark.parametrize("failing", ["os.fsync", "pathlib.Path.rename"])
def test_a_failure_leaves_the_earlier_output(tmp_path, source, monkeypatch, failing):
    write(tmp_path / "out", source)
    before = contents(tmp_path)
    rename = Path.rename

    def fail(first, *rest):
        if rest and first.suffix != ".partial":  # the earlier folder steps aside, and comes back
            return rename(first, *rest)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(failing, fail)
    with pytest.raises(CalibrantError, match="No space left"):
        write(tmp_path / "out", source, "second.onnx")
    assert contents(tmp_path) == before


def test_the_hub_reads_the_card(tmp_path):
    original = make(tmp_path, {"README.md": "---\r\nlicense: 'mit'\r\nother: 1\r\n---\r\nlicense: none"}) / "README.md"
    source = ModelFolder("owner/model", tmp_path, Layout.ONNX, hub_name="owner/model", card=original)
    card = ModelCard(model_card(source, "41.2 dB"))
    assert (card.data.license, card.data.base_model) == ("mit", "owner/model")
    assert "41.2 dB" in card.text


MARKUP = st.lists(st.sampled_from(["`", "```", "\n", "<script>", "![a](b)", "# ", "---", "\x1b[2J", " "])).map("".join)


@given(name=MARKUP, evidence=MARKUP)
def test_names_and_evidence_stay_text_in_the_card(name, evidence):
    source = ModelFolder(name, Path("/home/someone", f"m{name}"), Layout.ONNX)
    text = ModelCard(model_card(source, evidence)).text
    page = MarkdownIt().render(text)
    assert not any(found in page for found in ("<script", "<img", "<hr", "\x1b", "someone"))
    assert (page.count("<h1>"), page.count("<pre>")) == (1, 1)
