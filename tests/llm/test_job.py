"""Checkpoints to GGUF and compressed-tensors, judged by the libraries that read those."""

import logging
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Recipe
from calibrant.evaluate import verdict
from calibrant.flow import walk
from calibrant.hub import find_folder
from calibrant.llm import choosing, prompts, rounding, solving, texts
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.compare import compare_checkpoint
from calibrant.llm.formats import GGUF
from calibrant.llm.sensitivity import MatrixSensitivity, sensitivities
from calibrant.llm.solving import GroupSolver
from tests.llm.checkpoints import (
    GEMMA4,
    TEXT,
    edit_json,
    edit_tensors,
    hide_llama_cpp,
    logits_with,
    save_checkpoint,
    write,
)

SMALL = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 128}
TOKENS = np.random.default_rng(0).integers(0, 500, (12, 1, 128))
CALIBRATION = list(TOKENS[:8])
TEST = list(TOKENS[8:])
COMPRESSED = {"target": "compressed-tensors"}

pytestmark = pytest.mark.filterwarnings("ignore:(NOTICEABLY DIFFERENT|ACCURACY COLLAPSED)")  # the models are random


@pytest.fixture(scope="module", autouse=True)
def simulated(few_tokens):
    """test_served.py verifies in llama.cpp."""
    with pytest.MonkeyPatch.context() as patch:
        hide_llama_cpp(patch)
        yield


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, **SMALL)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("untied"), "qwen2", "qwen2", **SMALL)


@pytest.fixture(scope="module")
def four_bits(tied, tmp_path_factory):
    path = tmp_path_factory.mktemp("written") / "model.gguf"
    return calibrant.quantize(tied, CALIBRATION, eval_data=TEST, weights="q4_0", output=path), path


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "checkpoint")


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1}


def container_of(folder):
    files = CheckpointFiles(find_folder(folder, checkpoint=True))
    return files, GGUF.container_for(files)


def float_logits(folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return module(torch.tensor(np.concatenate(TEST))).logits


def divergence(want, got):
    return float((want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean())


def divergence_of(result):
    return result.comparison.outputs[0].kl_divergence


def as_q8_0(inputs):
    return gguf.dequantize(gguf.quantize(inputs, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0)


def test_the_figures_are_those_of_the_written_file(tied, four_bits):
    result, path = four_bits
    files, container = container_of(tied)
    stored = {name: container.open(path).read(name) for name in files.shapes}
    want = float_logits(tied)
    got = torch.tensor(np.stack([logits_with(tied, stored, window[0].tolist(), as_q8_0) for window in TEST]))
    logits, on_code = result.comparison.outputs
    assert logits.kl_divergence == pytest.approx(divergence(want, got), rel=1e-3)
    assert logits.top1_agreement == pytest.approx(float((want.argmax(-1) == got.argmax(-1)).float().mean()), abs=0.005)
    surprise = torch.nn.functional.cross_entropy(got[:, :-1].transpose(1, 2), torch.tensor(TOKENS[8:, 0, 1:]))
    assert logits.quantized_perplexity == pytest.approx(float(surprise.exp()), rel=1e-3)
    assert on_code.name == "logits on Python code"
    assert 0 < on_code.kl_divergence != logits.kl_divergence
    assert (result.comparison.data, result.comparison.quantized_bytes) == ("held-out", path.stat().st_size)
    assert [each.name for each in path.parent.iterdir()] == ["model.gguf"]


def test_the_walk_beats_rounding_without_data(tied, four_bits, tmp_path):
    result, path = four_bits
    files, container = container_of(tied)
    write(container, files, container.open(path).types, tmp_path / "blind.gguf")
    blind = compare_checkpoint(tied, tmp_path / "blind.gguf", calibrant.Data(TEST))
    assert divergence_of(result) < 0.9 * blind.outputs[0].kl_divergence
    assert compare_checkpoint(tied, path, calibrant.Data(TEST)).outputs == result.comparison.outputs


def test_with_a_type_alone_the_table_stays_wider(four_bits):
    result, path = four_bits
    types = types_in(path)
    assert types.pop("token_embd.weight") == "Q8_0"
    assert set(types.values()) == {"Q4_0"}
    assert "14 q4_0, 1 q8_0" in str(result)
    assert {layer["weights"] for layer in result.to_dict()["plan"]["layers"]} == {"q4_0", "q8_0"}


def test_a_result_is_saved_again_and_reported(four_bits, tmp_path):
    result, path = four_bits
    result.save(path)
    result.save(tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    result.report(tmp_path / "report.html")
    assert "q4_0; set by the settings" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(CalibrantError, match="not held in memory"):
        _ = result.model


def test_a_size_goes_to_the_tensors_that_matter(untied, tmp_path):
    """The second block's weights round as badly as the first's, but its outputs are made too small to matter."""
    folder = copy_of(untied, tmp_path)

    def quieten(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] *= 0.02

    edit_tensors(folder, quieten)
    _, container = container_of(folder)
    limit = container.size(dict.fromkeys(container.slots, "q5_0"))
    result = calibrant.quantize(folder, CALIBRATION, max_size=limit, output=tmp_path / "mix.gguf", verify=False)
    assert 0.98 * limit < (tmp_path / "mix.gguf").stat().st_size <= limit
    assert result.budget_met
    types = types_in(tmp_path / "mix.gguf")
    assert {types[name] for name in types if name.startswith("blk.1.ffn")} <= {"Q4_0", "IQ4_NL"}
    assert types["blk.0.attn_v.weight"] not in ("Q4_0", "IQ4_NL", "Q4_1")


def test_without_data_or_settings_it_generates_text_and_takes_four_and_a_half_bits(tmp_path):
    folder = save_checkpoint(tmp_path / "wide", num_hidden_layers=1, max_position_embeddings=128)
    result = calibrant.quantize(folder, target="gguf")
    result.save(tmp_path / "model.gguf")
    matrices = [tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors if len(tensor.shape) > 1]
    assert 4.4 < 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices) <= 4.5
    assert len({each.tensor_type for each in matrices}) > 1
    assert result.comparison.data == "held-out"
    assert "Calibrated on 0 tokens of the data" in str(result)


def test_the_embedding_is_rounded_for_its_hessian(tied, monkeypatch):
    options = {"eval_data": TEST, "recipe": Recipe(weights="f16").rule("*.embed_tokens", weights="q4_0")}
    solved = calibrant.quantize(tied, CALIBRATION, target="gguf", **options)
    in_pieces = rounding.Rounder._in_pieces
    monkeypatch.setattr(rounding.Rounder, "_in_pieces", lambda *args: in_pieces(*args[:-1], None))
    blind = calibrant.quantize(tied, CALIBRATION, target="gguf", **options)
    assert solved.comparison.outputs[0].kl_divergence < 0.95 * blind.comparison.outputs[0].kl_divergence


def test_a_tied_matrix_costs_what_it_does_as_a_table_and_as_a_head(tied, tmp_path):
    def cost(folder):
        model = CheckpointModel(CheckpointFiles(find_folder(folder, checkpoint=True)))
        windows = list(texts.windows_of(calibrant.Data(CALIBRATION), model))
        found = sensitivities(model, windows, {"model.embed_tokens.weight", "lm_head.weight"})
        return {name: sensitivity.rows for each in found for name, sensitivity in each.items()}

    apart = copy_of(tied, tmp_path)
    edit_json(apart / "config.json", lambda config: config.update(tie_word_embeddings=False))
    edit_tensors(apart, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}))
    (both,) = cost(tied).values()
    np.testing.assert_allclose(both, sum(cost(apart).values()), rtol=1e-4)


def test_the_walk_begins_with_the_rounded_embedding(tied, monkeypatch):
    drifts = []
    solve = GroupSolver._solve_together
    monkeypatch.setattr(GroupSolver, "_solve_together", lambda *args: drifts.append(args[2].gram.drift) or solve(*args))
    calibrant.quantize(tied, CALIBRATION, target="gguf", weights="q4_0", verify=False)
    assert drifts[0].abs().max() > 0


def test_a_size_goes_by_the_rows_that_matter(tied):
    """An error is larger in a large row, so it costs more where the gradient falls on those."""
    files, container = container_of(tied)
    slot = container.slots["model.layers.0.mlp.up_proj.weight"]
    sizes = np.square(files.read(slot.name).astype("f")).sum(axis=1)

    def error(row):
        sensitivity = MatrixSensitivity(torch.eye(slot.shape[1]), torch.eye(len(sizes))[row])
        return choosing._errors(torch.from_numpy(files.read(slot.name)), slot, ["q4_0"], sensitivity)["q4_0"]

    assert error(sizes.argmax()) / error(sizes.argmin()) == pytest.approx(sizes.max() / sizes.min(), rel=1e-3)


def test_a_loss_on_code_lowers_the_verdict_on_other_text(untied, tmp_path):
    """The text has only tokens from 480 on, and only the others' embeddings are damaged."""
    decided = copy_of(untied, tmp_path)
    edit_tensors(decided, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"] * 16}))
    damaged = shutil.copytree(decided, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors["model.embed_tokens.weight"][:480].fill(1))
    calibrant.quantize(damaged, weights="f16", verify=False, output=tmp_path / "damaged.gguf")
    comparison = calibrant.compare(decided, tmp_path / "damaged.gguf", list(480 + TOKENS % 20))
    assert comparison.outputs[0].kl_divergence < 1e-3
    assert "Python code" in comparison.findings[0].cause


def test_text_is_split_and_joined_by_generated_text(tied, tmp_path):
    (tmp_path / "text.txt").write_text(
        "".join(f"{index**3} {TEXT[index:][:60]}" for index in range(90)), encoding="utf-8"
    )
    result = calibrant.quantize(tied, tmp_path / "text.txt", target="gguf", weights="q8_0")
    assert result.comparison.data == "held-out"
    assert "Calibrated on 1,024 tokens of the data, and " in str(result)
    assert "and 0 that the float model generated" not in str(result)


def test_too_little_text_is_made_up_with_generated_text(tied):
    result = calibrant.quantize(tied, CALIBRATION[:1], eval_data=TEST, **COMPRESSED)
    generated = re.search(r"Calibrated on 128 tokens of the data, and ([\d,]+) that", str(result))[1]
    assert int(generated.replace(",", "")) >= 0.9 * (1024 - 128)


def test_calibration_text_is_never_called_held_out(tied):
    result = calibrant.quantize(tied, CALIBRATION, eval_data=CALIBRATION[:1], **COMPRESSED)
    assert result.comparison.data == "calibration"


@pytest.mark.parametrize("settings", [{"weights": "int4"}, {"weights": "int8"}, {"activations": "int8"}], ids=str)
def test_transformers_loads_compressed_tensors_and_finds_what_was_reported(untied, tmp_path, settings):
    pytest.importorskip("compressed_tensors")
    result = calibrant.quantize(untied, CALIBRATION, eval_data=TEST, output=tmp_path / "out", **COMPRESSED, **settings)
    found = divergence(float_logits(untied), float_logits(tmp_path / "out"))
    assert divergence_of(result) == pytest.approx(found, rel=0.05)
    assert found < (0.05 if "int4" in settings.values() else 0.002)
    assert "logits on Python code" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_smoothing_saves_int8_inputs_from_large_channels(untied, tmp_path):
    folder = copy_of(untied, tmp_path)

    def enlarge_a_channel(tensors):
        for block in ("model.layers.0", "model.layers.1"):
            tensors[f"{block}.input_layernorm.weight"][3] *= 100
            tensors[f"{block}.mlp.up_proj.weight"][3] *= 100
            for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj"):
                tensors[f"{block}.{name}.weight"][:, 3] /= 100

    edit_tensors(folder, enlarge_a_channel)
    options = {"eval_data": TEST, "activations": "int8", **COMPRESSED}
    smoothed = calibrant.quantize(folder, CALIBRATION, **options)
    plain = calibrant.quantize(folder, CALIBRATION, recipe=Recipe(smoothing=False), **options)
    assert divergence_of(smoothed) < divergence_of(plain) / 10


def test_both_formats_calibrate_on_the_same_generated_text(tied, monkeypatch):
    walked = []
    monkeypatch.setattr(rounding.Rounder, "_walk", lambda _, windows, __: walked.append(windows) or 1 / 0)
    for options in ({"target": "gguf", "weights": "q8_0"}, COMPRESSED):
        with pytest.raises(ZeroDivisionError):
            calibrant.quantize(tied, CALIBRATION, verify=False, **options)
    in_gguf, in_compressed = ([window.record.digest for window in windows] for windows in walked)
    assert in_gguf == in_compressed
    assert len(in_gguf) > len(CALIBRATION)


def test_more_generated_text_takes_no_more_passes_over_the_checkpoint(tied, monkeypatch):
    model = CheckpointModel(CheckpointFiles(find_folder(tied, checkpoint=True)))
    assert model.anatomies  # which reads all weights once
    names = []
    read = CheckpointFiles.read
    monkeypatch.setattr(CheckpointFiles, "read", lambda *args: names.append(args[1]) or read(*args))
    monkeypatch.setattr(prompts, "LONGEST_PASSAGE", 8)
    for count in (2_000, 8_000):
        names.clear()
        assert sum(window.size for window in texts.generate(model, count, hold_out=False)) > 0.9 * count
        assert names.count("model.layers.1.mlp.up_proj.weight") <= 8


def test_each_layer_chooses_its_damping_from_both_kinds_of_text(tied, monkeypatch):
    calls = []
    validated = solving.validated
    monkeypatch.setattr(solving, "validated", lambda *args: calls.append((args[1], validated(*args))) or calls[-1][1])
    calibrant.quantize(tied, CALIBRATION, verify=False, **COMPRESSED)
    assert {len(folds) for folds, _ in calls} == {2}
    assert len({strength for _, (_, strength) in calls}) > 4


def test_rows_make_up_for_each_other_where_few_directions_matter(untied, tmp_path, monkeypatch):
    """Each attention hands on only four directions of its values, and only those are rounded."""
    folder = copy_of(untied, tmp_path)

    def narrow(tensors):
        for layer in (0, 1):
            output = tensors[f"model.layers.{layer}.self_attn.o_proj.weight"]
            output[:] = np.tile(output[:, :1] @ output[:1, :16], 4) * 30

    edit_tensors(folder, narrow)
    options = {"eval_data": TEST, "target": "gguf", "recipe": Recipe(weights="f16").rule("*.v_proj", weights="q4_0")}
    with_feedback = calibrant.quantize(folder, CALIBRATION, **options)
    monkeypatch.setattr(choosing, "worthwhile_feedback", lambda _: (None, 1.0))
    assert divergence_of(with_feedback) < 0.8 * divergence_of(calibrant.quantize(folder, CALIBRATION, **options))


def test_the_bytes_do_not_depend_on_the_workers(tmp_path):
    folder = save_checkpoint(
        tmp_path / "wide", intermediate_size=1280, num_hidden_layers=1, max_position_embeddings=128
    )
    for workers in (1, 5):
        calibrant.quantize(folder, CALIBRATION, workers=workers, verify=False, output=tmp_path / f"{workers}.gguf")
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "5.gguf").read_bytes()


def test_a_run_says_what_it_will_cost_before_it_reads_a_weight(tied, monkeypatch, caplog):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(CheckpointFiles, "read", lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO, "calibrant"), pytest.raises(ZeroDivisionError):
        calibrant.quantize(tied, CALIBRATION, **COMPRESSED)
    assert re.fullmatch(
        r"this takes .*minute.* on 12 cores, 1\.\d GB of memory and 0\.1 GB of disk", caplog.messages[0]
    )


def test_a_run_that_the_disk_has_no_room_for_is_refused(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(CalibrantError, match="Free some space"):
        calibrant.quantize(tied, CALIBRATION, output=tmp_path / "out", **COMPRESSED)
    assert not list(tmp_path.iterdir())


def test_carried_keys_and_values_are_verified_and_resumed(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    folder = save_checkpoint(tmp_path / "gemma", "gemma4_text", None, **SMALL | GEMMA4)
    result = calibrant.quantize(folder, CALIBRATION, eval_data=TEST, output=tmp_path / "whole", **COMPRESSED)
    assert "without data" not in str(result)
    found = divergence(float_logits(folder), float_logits(tmp_path / "whole"))
    assert divergence_of(result) == pytest.approx(found, rel=0.02)

    options = {"output": tmp_path / "resumed", "verify": False, **COMPRESSED}
    solve = GroupSolver._solve_together
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GroupSolver, "_solve_together", lambda *args: 1 / 0 if ".3." in args[1][0] else solve(*args))
        calibrant.quantize(folder, CALIBRATION, **options)
    calibrant.quantize(folder, CALIBRATION, **options)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed")}) == 1


def test_rules_set_types_and_what_stays_float_is_listed(tied, tmp_path):
    recipe = Recipe().rule("*.down_proj", weights="q8_0")
    with pytest.warns(CalibrantWarning, match="do not divide into blocks"):
        result = calibrant.quantize(
            tied, CALIBRATION, weights="q5_k", recipe=recipe, exclude="*.0.*q_proj", output=tmp_path / "m.gguf"
        )
    types = types_in(tmp_path / "m.gguf")
    assert [types[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_k", "ffn_down")] == ["F16", "Q5_0", "Q8_0"]
    assert "q_proj.weight: excluded by the rule '*.0.*q_proj'" in str(result)


KILLED = """
import os, sys, numpy, calibrant
from calibrant.llm import texts
from calibrant.llm.solving import GroupSolver
texts._FEWEST_TOKENS = 256
solve = GroupSolver._solve_together
GroupSolver._solve_together = lambda *args: os._exit(9) if "1.mlp" in args[1][0] else solve(*args)
calibrant.quantize(sys.argv[1], list(numpy.load(sys.argv[2])), weights="q4_0", output=sys.argv[3], verify=False)
"""


def test_a_killed_run_is_resumed_to_the_same_file(tied, four_bits, tmp_path, monkeypatch):
    np.save(tmp_path / "tokens.npy", TOKENS[:8])
    path = tmp_path / "model.gguf"
    assert subprocess.run([sys.executable, "-c", KILLED, tied, tmp_path / "tokens.npy", path]).returncode == 9
    assert not path.exists()
    options = {"weights": "q4_0", "output": path, "verify": False}
    with pytest.raises(CalibrantError, match="had another model, other data"):
        calibrant.quantize(tied, CALIBRATION[::-1], **options)

    solved = []
    solve = GroupSolver._solve_together
    monkeypatch.setattr(GroupSolver, "_solve_together", lambda *args: solved.append(args[1][0]) or solve(*args))
    calibrant.quantize(tied, CALIBRATION, **options)
    assert {name.split(".")[2] for name in solved} == {"1"}
    assert path.read_bytes() == four_bits[1].read_bytes()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.gguf", "tokens.npy"]


def test_spilling_changes_nothing(tied, four_bits, tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MEMORY_BUDGET", 100_000)
    with pytest.warns(CalibrantWarning, match="no unfinished run"):
        calibrant.quantize(tied, CALIBRATION, weights="q4_0", output=tmp_path / "m.gguf", verify=False, resume=True)
    assert (tmp_path / "m.gguf").read_bytes() == four_bits[1].read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "10kB"}, "the smallest file has"),
        ({"max_size": "100kB", "weights": "q8_0"}, "leave out --weights"),
        ({"weights": "int4"}, "takes no int4 weights"),
        ({"weights": "q4_0", **COMPRESSED}, "takes no q4_0 weights"),
        ({"weights": "int4", "activations": "int8", **COMPRESSED}, "takes no int4 weights"),
        ({"activations": "int8"}, "takes the activations none"),
        ({"method": "minmax", "min_sqnr": 30}, "no use for method, min_sqnr"),
        ({"recipe": Recipe().rule("*", clipping=False)}, "a rule can set only"),
        ({"exclude": "*.up_prj"}, "matches no matrix"),
        ({"exclude": "*.q_proj", **COMPRESSED}, "must all have one type"),
        ({"data": [np.full((1, 8), 512)]}, "tokens outside the 512"),
        ({"data": [np.zeros((1, 129), int)]}, "128 positions"),
        ({"resume": True}, "nothing to resume"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_before_a_weight_is_read(tied, monkeypatch, options, message):
    monkeypatch.delattr(CheckpointFiles, "read")
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(tied, **{"data": CALIBRATION, "target": "gguf"} | options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(model_type="new")), "cannot read"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(num_hidden_layers=3)), "layers.2"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(intermediate_size=64)), "shape"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(num_hidden_layers=10**7)), "tensors"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(vocab_size=10**10)), "asks for"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(quantization_config={})), "already"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"<html>"), "safetensors"),
        (lambda folder: edit_tensors(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"].fill(np.nan)), "NaN"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_leaves_nothing(tied, tmp_path, damage, message):
    folder = copy_of(tied, tmp_path)
    damage(folder)
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(folder, CALIBRATION, output=tmp_path / "out", **COMPRESSED)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_end_of_a_long_text_calibrates_and_is_reported_on(tied):
    windows = list(np.sort(np.random.default_rng(0).integers(0, 500, 300 * 128)).reshape(300, 1, 128))
    given = texts.given_texts(
        CheckpointModel(CheckpointFiles(find_folder(tied, checkpoint=True))), calibrant.Data(windows), True
    )
    for part in (given.calibration, given.held_out):
        assert np.mean([texts.tokens_of(window) for window in part]) == pytest.approx(250, abs=30)


@pytest.mark.parametrize("settings", [{"weights": "q8_0"}, COMPRESSED], ids=["gguf", "compressed-tensors"])
def test_a_collapsed_language_model_replaces_nothing(tied, tmp_path, monkeypatch, settings):
    output = tmp_path / ("w4" if settings is COMPRESSED else "model.gguf")
    file = output / "model.safetensors" if settings is COMPRESSED else output
    calibrant.quantize(tied, CALIBRATION[:2], output=output, verify=False, **settings)
    earlier = file.read_bytes()
    monkeypatch.setattr(verdict, "_DIVERGENCE", verdict.Limits(0, 0))
    result = calibrant.quantize(tied, CALIBRATION, eval_data=TEST, output=output, **settings)
    assert (result.comparison.verdict, file.read_bytes() == earlier) == ("collapsed", True)
    assert sorted(path.name for path in tmp_path.iterdir()) in (
        ["model.collapsed.gguf", "model.gguf"],
        ["w4", "w4.collapsed"],
    )


def differences(comparison):
    return [finding["cause"] for finding in comparison.to_dict()["findings"] if "weights alone" in finding["cause"]]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.rope.freq_base", 50.0),
        ("llama.attention.layer_norm_rms_epsilon", 0.1),
        ("llama.attention.head_count_kv", 1),
    ],
)
def test_compare_holds_a_gguf_files_keys_against_the_checkpoint(tied, four_bits, tmp_path, key, value):
    path = shutil.copy(four_bits[1], tmp_path)
    assert differences(calibrant.compare(tied, path, TEST)) == []
    reader = gguf.GGUFReader(path, "r+")
    reader.get_field(key).parts[-1][0] = value
    reader.data.flush()
    comparison = calibrant.compare(tied, path, TEST)
    assert (comparison.verdict != "close", key in differences(comparison)[0]) == (True, True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda config: config.update(hidden_act="relu"), "hidden_act"),
        (lambda config: config["rope_parameters"].update(rope_theta=5.0), "rope_theta"),
        (lambda config: config["quantization_config"]["ignore"].append("re:.*o_proj"), "o_proj"),
        (
            lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(group_size=32),
            "proj",
        ),
    ],
)
def test_compare_holds_a_folders_config_against_the_checkpoint(tied, tmp_path, change, named):
    calibrant.quantize(tied, CALIBRATION[:2], output=tmp_path / "w4", verify=False, **COMPRESSED)
    assert differences(calibrant.compare(tied, tmp_path / "w4", TEST)) == []
    edit_json(tmp_path / "w4/config.json", change)
    assert named in differences(calibrant.compare(tied, tmp_path / "w4", TEST))[0]
