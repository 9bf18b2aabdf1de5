"""Templates that the `gguf` package writes from a Llama's float file, changed as converters and users change them."""

import shutil
import stat
import sys

import gguf
import numpy as np
import pytest

import calibrant
from calibrant import CalibrantError
from calibrant.llm.gguf.matching import Patterns, match
from tests.llm.checkpoints import edit_json, edit_tensors, hide_llama_cpp, save_checkpoint
from tests.support import decibels

WINDOWS = list(np.random.default_rng(0).integers(0, 500, (8, 1, 64)))
SMALL = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 128}
DOWN = "blk.0.ffn_down.weight"

pytestmark = pytest.mark.usefixtures("few_tokens")


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    hide_llama_cpp(monkeypatch)


def float_file_of(folder):
    with pytest.MonkeyPatch.context() as patch:
        hide_llama_cpp(patch)
        calibrant.quantize(folder, weights="f16", verify=False, output=folder.with_suffix(".gguf"))
    return folder.with_suffix(".gguf")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama") / "model", **SMALL)


@pytest.fixture(scope="module")
def template(folder):
    return float_file_of(folder)


def values_in(file):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors}


def rewritten(template, path, change=lambda tensors: None, kind="F16", keys=(), **settings):
    reader = gguf.GGUFReader(template)
    writer = gguf.GGUFWriter(path, "llama", **settings)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for key in keys:
        writer.add_key_value(*key)
    tensors = values_in(template)
    change(tensors)
    for name, values in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(folder, template, path, **options):
    return calibrant.quantize(
        folder, WINDOWS, template=template, output=path, **{"weights": "q4_0", "verify": False} | options
    )


def test_a_template_gives_the_file_that_the_built_in_layout_does(folder, template, tmp_path):
    quantized(folder, None, tmp_path / "built in.gguf")
    quantized(folder, template, tmp_path / "whole.gguf")
    rewritten(template, tmp_path / "split.gguf", split_max_tensors=8)
    quantized(folder, tmp_path / "split-00001-of-00003.gguf", tmp_path / "joined.gguf")
    assert len({(tmp_path / f"{name}.gguf").read_bytes() for name in ("built in", "whole", "joined")}) == 1
    with pytest.raises(CalibrantError, match="Give the first"):
        quantized(folder, tmp_path / "split-00002-of-00003.gguf", tmp_path / "joined.gguf")


def test_keys_and_small_tensors_are_copied_whatever_they_are(folder, template, tmp_path):
    keys = [("new.count", 2**40, gguf.GGUFValueType.UINT64), ("new.flags", [True, False], gguf.GGUFValueType.ARRAY)]
    given = rewritten(
        template, tmp_path / "t.gguf", lambda tensors: tensors.update(new=np.arange(5, dtype="f")), keys=keys
    )
    quantized(folder, given, tmp_path / "out.gguf")
    found = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert [(found[key].contents(), found[key].types[0]) for key, *_ in keys] == [tuple(each[1:]) for each in keys]
    assert values_in(tmp_path / "out.gguf")["new"].tolist() == [0, 1, 2, 3, 4]


def test_permuted_columns_are_solved_in_the_files_order(folder, template, tmp_path):
    """The result is that for a model whose own channels have that order."""
    order = np.random.default_rng(1).permutation(128)
    given = rewritten(template, tmp_path / "t.gguf", lambda tensors: tensors.update({DOWN: tensors[DOWN][:, order]}))
    recipe = (
        calibrant.Recipe(weights="f16").rule("*.0.mlp.down_proj", weights="q4_0").rule("*.0.*.o_proj", weights="q4_0")
    )
    options = {"weights": None, "recipe": recipe, "verify": True, "eval_data": WINDOWS[:2]}
    through_template = quantized(folder, given, tmp_path / "out.gguf", **options)

    def permute(tensors):
        for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
            tensors[f"model.layers.0.mlp.{name}.weight"] = tensors[f"model.layers.0.mlp.{name}.weight"].take(
                order, axis
            )

    permuted = shutil.copytree(folder, tmp_path / "permuted")
    edit_tensors(permuted, permute)
    direct = quantized(permuted, None, tmp_path / "direct.gguf", **options)
    assert decibels(values_in(tmp_path / "direct.gguf")[DOWN], values_in(tmp_path / "out.gguf")[DOWN]) > 30
    divergences = [each.comparison.outputs[0].kl_divergence for each in (through_template, direct)]
    assert divergences[0] == pytest.approx(divergences[1], rel=0.05)


@pytest.mark.parametrize("change", [lambda values: values * 0.3, lambda values: values.T], ids=["scaled", "turned"])
def test_a_matrix_without_a_match_is_rounded_without_data_and_listed(folder, template, tmp_path, change):
    given = rewritten(template, tmp_path / "t.gguf", lambda tensors: tensors.update({DOWN: change(tensors[DOWN])}))
    result = quantized(folder, given, tmp_path / "out.gguf", verify=True)
    assert f"Rounded without data: '{DOWN}'" in str(result)
    assert 18 < decibels(values_in(given)[DOWN], values_in(tmp_path / "out.gguf")[DOWN]) < 30
    assert any("cannot include" in finding.cause for finding in result.comparison.findings)


def test_a_matrix_that_is_not_weighed_does_not_get_the_fewest_bits(folder, template, tmp_path):
    given = rewritten(template, tmp_path / "t.gguf", lambda tensors: tensors.update({DOWN: tensors[DOWN] * 0.3}))
    result = quantized(folder, given, tmp_path / "out.gguf", weights=None, max_size=int(0.48 * given.stat().st_size))
    assert result.plan.types[DOWN] not in ("q4_0", "iq4_nl", "q4_1")


def nudged(name, rows=slice(None)):
    def change(tensors):
        values = tensors[name][rows]
        values += 0.03 * np.abs(values).mean() * np.random.default_rng(0).normal(size=values.shape).astype("f")

    return change


@pytest.mark.parametrize(
    "tuning",
    [
        nudged("model.layers.1.self_attn.v_proj.weight"),
        nudged("model.embed_tokens.weight", slice(500, 502)),
        nudged("model.layers.0.input_layernorm.weight"),
    ],
    ids=["one matrix", "two tokens", "one norm"],
)
def test_the_template_of_a_base_model_is_refused_for_its_fine_tuning(folder, template, tmp_path, tuning):
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    edit_tensors(tuned, tuning)
    with pytest.raises(CalibrantError, match="holds other weights"):
        quantized(tuned, template, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [tuned]


def test_a_known_familys_template_with_other_keys_earns_no_verdict(folder, template, tmp_path):
    changed = shutil.copytree(folder, tmp_path / "changed")
    edit_json(changed / "config.json", lambda config: config.update(rms_norm_eps=1e-4))
    result = quantized(changed, template, tmp_path / "out.gguf", weights="q8_0", verify=True)
    assert any("rms_epsilon" in finding.cause for finding in result.comparison.findings)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda config: config["rope_parameters"].update(rope_theta=5e5), "rope.freq_base"),
        ("tokenizer_config.json", lambda config: config.update(eos_token="<think>"), "ends a text with"),
    ],
)
def test_a_template_from_before_a_fix_of_the_configs_is_refused(
    unknown_family, template, tmp_path, file, change, message
):
    edit_json(unknown_family / file, change)
    with pytest.raises(CalibrantError, match=message):
        quantized(unknown_family, template, tmp_path / "out.gguf")


def test_a_template_without_the_chat_template_is_refused(folder, template, tmp_path):
    (tmp_path / "t.gguf").write_bytes(
        template.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.chat_templatf")
    )
    with pytest.raises(CalibrantError, match="chat template"):
        quantized(folder, tmp_path / "t.gguf", tmp_path / "out.gguf")


def test_all_parts_of_a_split_file_count_for_its_size(folder, template, tmp_path):
    rewritten(template, tmp_path / "split.gguf", split_max_tensors=8)
    comparison = calibrant.compare(folder, tmp_path / "split-00001-of-00003.gguf", WINDOWS[:1])
    assert comparison.quantized_bytes == sum(part.stat().st_size for part in tmp_path.iterdir())


def test_what_is_no_template_is_refused(folder, template, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "short.gguf").write_bytes(template.read_bytes()[:-9])
    cases = {
        rewritten(template, tmp_path / "q8.gguf", kind="Q8_0"): "quantized already",
        rewritten(template, tmp_path / "mmproj.gguf", lambda tensors: tensors.pop("token_embd.weight")): "projector",
        tmp_path / "page.gguf": "not a GGUF file",
        tmp_path / "short.gguf": "ends within",
        tmp_path / "absent.gguf": "does not exist",
    }
    for given, message in cases.items():
        with pytest.raises(CalibrantError, match=message):
            quantized(folder, given, tmp_path / "out.gguf")
    with pytest.raises(CalibrantError, match="no use for template"):
        quantized(folder, template, tmp_path / "out", target="compressed-tensors", weights=None)


def test_the_output_never_replaces_the_template(folder, template):
    before = template.read_bytes()
    with pytest.raises(CalibrantError):
        quantized(folder, template, template)
    assert template.read_bytes() == before


def patterns(matrices):
    return {name: Patterns(each.shape, each.reshape(-1, each.shape[-1]).__getitem__) for name, each in matrices.items()}


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_found_however_they_are_joined_split_stacked_and_padded(seed):
    random = np.random.default_rng(seed)
    checkpoint = {name: random.integers(1, 2**16, (12, 8), np.uint16) for name in "abcdef"}
    checkpoint["a"][random.integers(0, 12, 4)] = 0  # untrained rows
    checkpoint["b"][3] = checkpoint["b"][7]
    checkpoint["copy"] = checkpoint["c"].copy()  # as a layer that a merge has doubled
    order = random.permutation(8)
    template = {
        "padded": np.vstack([checkpoint["a"], np.zeros((3, 8), np.uint16)]),
        "joined": random.permutation(np.vstack([checkpoint["b"], checkpoint["d"]])),
        "stacked": np.stack([checkpoint["c"], checkpoint["copy"]]),
        "even": checkpoint["e"][::2],
        "odd": checkpoint["e"][1::2],
        "permuted": random.permutation(checkpoint["f"])[:, order],
        "foreign": random.integers(1, 2**16, (12, 8), np.uint16),
    }
    found = match(patterns(template), patterns(checkpoint))
    assert template.keys() - found.parts.keys() == {"foreign"}
    for name, parts in found.parts.items():
        rebuilt = np.zeros_like(template[name]).reshape(-1, 8)
        for part in parts:
            rebuilt[part.places] = checkpoint[part.name][part.rows][:, found.column_orders.get(part.name, slice(None))]
        np.testing.assert_array_equal(rebuilt.reshape(template[name].shape), template[name])
    taken = sorted((part.name, row) for parts in found.parts.values() for part in parts for row in part.rows)
    assert taken == sorted((name, row) for name in checkpoint for row in range(12))


@pytest.fixture
def unknown_family(folder, tmp_path):
    """It computes as the Llama does, so that one's float file is its template."""
    granite = shutil.copytree(folder, tmp_path / "my model")
    changes = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "attention_multiplier": 0.25}
    edit_json(granite / "config.json", lambda config: config.update(changes, auto_map={"AutoConfig": "own.Config"}))
    (granite / "own.py").write_text("raise SystemExit")
    return granite


def install_converter(folder, body):
    folder.mkdir()
    script = folder / "convert_hf_to_gguf.py"
    script.write_text(f"#!{sys.executable}\nimport pathlib, shutil, sys\n{body}\n")
    script.chmod(script.stat().st_mode | stat.S_IXUSR)
    return folder


def test_without_a_converter_the_refusal_gives_the_command(unknown_family, tmp_path):
    with pytest.raises(
        CalibrantError, match=r"`python llama.cpp/convert_hf_to_gguf.py '.*my model' --outfile float.gguf`"
    ):
        quantized(unknown_family, None, tmp_path / "out.gguf")
    with pytest.raises(CalibrantError, match=r"measured only in llama\.cpp"):
        calibrant.compare(unknown_family, float_file_of(save_checkpoint(tmp_path / "other", **SMALL)), WINDOWS)


@pytest.mark.parametrize("variable", ["LLAMA_CPP", "PATH"])
def test_the_converter_is_found_and_sees_none_of_the_checkpoints_code(
    unknown_family, template, tmp_path, monkeypatch, variable
):
    body = f"""
folder = pathlib.Path(sys.argv[1])
assert (folder / "model.safetensors").is_file() and not list(folder.glob("*.py"))
assert "auto_map" not in (folder / "config.json").read_text() and "my model" not in " ".join(sys.argv[:-1])
shutil.copyfile({str(template)!r}, sys.argv[sys.argv.index("--outfile") + 1])
"""
    monkeypatch.setenv(variable, str(install_converter(tmp_path / "llama.cpp", body)))
    assert set(quantized(unknown_family, None, tmp_path / "out.gguf").plan.types.values()) == {"q4_0", "q8_0"}


def test_the_converter_does_not_see_the_masks_of_an_old_checkpoint(unknown_family, template, tmp_path, monkeypatch):
    edit_tensors(
        unknown_family, lambda tensors: tensors.update({"model.layers.0.attn.bias": np.ones((1, 1, 4, 4), "f")})
    )
    body = f"""
from safetensors.numpy import load_file
assert len(load_file(sys.argv[1] + "/model.safetensors")) == 21
shutil.copyfile({str(template)!r}, sys.argv[sys.argv.index("--outfile") + 1])
"""
    monkeypatch.setenv("LLAMA_CPP", str(install_converter(tmp_path / "llama.cpp", body)))
    assert quantized(unknown_family, None, tmp_path / "out.gguf").saved_path.is_file()


def test_a_converter_that_fails_is_quoted(unknown_family, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    with pytest.raises(CalibrantError, match="Name a checkout"):
        quantized(unknown_family, None, tmp_path / "out.gguf")
    monkeypatch.setenv(
        "LLAMA_CPP", str(install_converter(tmp_path / "llama.cpp", "sys.exit('Model X is not supported')"))
    )
    with pytest.raises(CalibrantError, match=r"Model X is not supported\. Try a newer"):
        quantized(unknown_family, None, tmp_path / "out.gguf")
    assert not list(tmp_path.glob("out*"))
