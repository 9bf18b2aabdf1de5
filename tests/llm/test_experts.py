"""Mixtures of experts: how each expert is solved, and that transformers loads what is written."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import calibrant
from calibrant import CalibrantError
from calibrant.flow import walk
from calibrant.hub import find_folder
from calibrant.llm import routed, solving, texts
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stacks import stored_stacks
from calibrant.llm.compressed.stacked import with_packable_experts
from calibrant.torch import load_compressed
from tests.llm.checkpoints import GEMMA4, edit_tensors, save_checkpoint
from tests.support import decibels

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:(NOTICEABLY DIFFERENT|ACCURACY COLLAPSED)")  # the models are random

SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 96, "tokenizer": None}
TOKENS = np.random.default_rng(0).integers(0, 96, (12, 1, 128))
OPTIONS = {"data": list(TOKENS[:8]), "eval_data": list(TOKENS[8:]), "target": "compressed-tensors"}
GRANITE = {
    "num_local_experts": 4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
# The settings, and whether transformers loads the result by itself.
FAMILIES = {
    "mixtral": ({"num_local_experts": 4}, True),
    "qwen2_moe": (QWEN, True),  # with a shared expert
    "granitemoe": (GRANITE, True),  # stored stacked, as are those below
    "granitemoeshared": (GRANITE | {"shared_intermediate_size": 32}, False),
    "gemma4_text": (GEMMA4 | QWEN | {"enable_moe_block": True, "top_k_experts": 2}, False),
}


@pytest.fixture(scope="module", autouse=True)
def few_tokens():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "_FEWEST_ROWS", 1024)
        patch.setattr(texts, "_FEWEST_TOKENS", 256)
        yield


def saved(folder, family, **settings):
    return save_checkpoint(folder / "float", family, **SMALL | FAMILIES.get(family, [{}])[0] | settings)


def divergence(result):
    return result.comparison.outputs[0].kl_divergence


def log_probabilities(module):
    with torch.no_grad():
        return module(torch.tensor(TOKENS[8:, 0])).logits.log_softmax(-1)


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def observed_inputs(monkeypatch, folder, **options):
    """What the solver was told of each matrix's input."""
    seen = {}
    solve = solving.GroupSolver._solve_together

    def note(self, names, observed, gain=None):
        seen.update(dict.fromkeys(names, observed))
        return solve(self, names, observed, gain)

    monkeypatch.setattr(solving.GroupSolver, "_solve_together", note)
    calibrant.quantize(folder, **OPTIONS | {"eval_data": None, "verify": False} | options)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_every_expert_is_solved_and_packed_and_loads_as_reported(family, tmp_path):
    folder = saved(tmp_path, family)
    result = calibrant.quantize(folder, output=tmp_path / "out", **OPTIONS)
    experts = [layer for layer in result.plan.layers if ".experts." in layer.name]
    assert len(experts) == 4 * 3 * json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    assert {layer.reason for layer in experts} == {"int4; the target's default"}
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert all(
        re.search(r"\.experts\.\d+\.\w+\.weight_(packed|scale|shape)$", name) for name in written if ".experts." in name
    )

    loaded, report = load_compressed(tmp_path / "out", dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    want, got = log_probabilities(in_transformers(folder)), log_probabilities(loaded)
    assert divergence(result) == pytest.approx(float((want.exp() * (want - got)).sum(-1).mean()), rel=0.03)
    assert (
        divergence(result) == calibrant.compare(folder, tmp_path / "out", OPTIONS["eval_data"]).outputs[0].kl_divergence
    )

    if FAMILIES[family][1]:
        assert torch.equal(log_probabilities(in_transformers(tmp_path / "out")), got)
    else:  # transformers alone would leave the experts random
        with pytest.raises(ValueError, match=r"calibrant\.torch\.load_compressed"):
            in_transformers(tmp_path / "out")
    assert ("load_compressed" in result._loading()) != FAMILIES[family][1]


def test_a_granite_and_its_mixtral_give_the_same_logits(tmp_path):
    folder = saved(tmp_path, "granitemoe", rms_norm_eps=0.01)
    files = CheckpointFiles(find_folder(folder, checkpoint=True))
    files = with_packable_experts(files, stored_stacks(files))
    tensors = {name: torch.tensor(files.read(name)) for name in files.shapes}
    mixtral = transformers.MixtralForCausalLM.from_pretrained(None, config=files.config, state_dict=tensors)
    assert decibels(log_probabilities(in_transformers(folder)).numpy(), log_probabilities(mixtral).numpy()) > 100


def test_an_experts_hessian_is_that_of_its_tokens_and_a_share_of_its_layers(tmp_path, monkeypatch):
    """The attention stays float, so the first mixture's input is the float model's."""
    folder = saved(tmp_path, "mixtral")
    calls = []
    whole = in_transformers(folder)
    whole.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    with torch.no_grad():
        whole(torch.tensor(TOKENS[:8, 0]))
    [(rows, chosen, weights)] = calls
    seen = observed_inputs(monkeypatch, folder, exclude="*.self_attn.*")
    for expert in range(4):
        own = rows * (weights * (chosen == expert)).sum(1, keepdim=True)
        borrowed = 32 * (weights**2).mean() * rows.T @ rows / len(rows)
        gram = seen[f"model.layers.0.block_sparse_moe.experts.{expert}.w1.weight"].gram
        assert gram.count == (chosen == expert).sum() + 32
        assert decibels((own.T @ own + borrowed).numpy(), gram.gram.numpy()) > 80


def test_an_expert_that_gets_no_token_is_solved_for_its_layers_input(tmp_path, monkeypatch):
    """Inputs lie in eight directions, and no token goes to the last expert."""
    folder = saved(tmp_path, "mixtral", num_hidden_layers=1, num_experts_per_tok=1)

    def narrow(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:] = embedding[:, :8] @ embedding[:8] * 10
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 0
        router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
        router[1], router[3] = -router[0], 0

    edit_tensors(folder, narrow)
    name = "model.layers.0.block_sparse_moe.experts.3.w1.weight"
    gram = observed_inputs(monkeypatch, folder, output=tmp_path / "out")[name].gram
    assert gram.count == routed._rows_to_borrow(64)
    exact, rounded = (
        load_compressed(each, dtype=torch.float32).model.layers[0].mlp.experts for each in (folder, tmp_path / "out")
    )
    error = (rounded.gate_up_proj - exact.gate_up_proj)[3].detach()
    uninformed = float((error**2).sum()) * float(gram.gram.trace()) / 64
    assert float((error @ gram.gram * error).sum()) < 0.6 * uninformed


def test_solved_experts_beat_those_rounded_without_data(tmp_path, monkeypatch):
    folder = saved(tmp_path, "granitemoe")
    options = OPTIONS | {"exclude": "*.self_attn.*"}
    solved = calibrant.quantize(folder, **options)
    for method in ("of_first", "of_down"):
        monkeypatch.setattr(routed.ExpertInputs, method, lambda *_: None)
    assert divergence(solved) < 0.85 * divergence(calibrant.quantize(folder, **options))


@pytest.mark.parametrize(("quiet", "expected"), [("w2", "int4"), ("o_proj", "int8")])
def test_a_size_goes_to_the_experts_where_they_matter(tmp_path, quiet, expected):
    """The size has room for wider experts or for wider attention, and one of the two is too quiet to matter."""
    folder = saved(tmp_path, "mixtral", num_local_experts=2, intermediate_size=32)

    def quieten(tensors):
        for name in tensors:
            tensors[name] *= 0.02 if f".{quiet}." in name else 1

    edit_tensors(folder, quieten)
    options = OPTIONS | {"eval_data": None, "verify": False}
    recipe = calibrant.Recipe(weights="int4").rule("*.experts.*", weights="int8")
    size = calibrant.quantize(folder, recipe=recipe, **options).comparison.quantized_bytes
    types = calibrant.quantize(folder, max_size=size + 500, **options).plan.types
    assert {kind for name, kind in types.items() if ".experts." in name} == {expected}


def test_a_rule_names_stacked_experts_as_the_checkpoint_does(tmp_path):
    recipe = calibrant.Recipe(weights="int4").rule("*put_linear", weights="int8")
    types = calibrant.quantize(saved(tmp_path, "granitemoe"), recipe=recipe, **OPTIONS).plan.types
    assert {(".experts." in name, kind) for name, kind in types.items()} == {(True, "int8"), (False, "int4")}


def test_stacked_experts_stay_stacked_if_all_are_excluded(tmp_path):
    folder = saved(tmp_path, "granitemoe")
    for some in ("*.experts.*", "model.layers.0.block_sparse_moe.input_linear.weight"):
        with pytest.raises(CalibrantError, match=r"0\.block_sparse_moe\.input_linear\.weight belongs to an") as refusal:
            calibrant.quantize(folder, exclude=some, **OPTIONS)
    patterns = re.findall(r"--exclude '(\S+)'", str(refusal.value))
    result = calibrant.quantize(folder, exclude=patterns, output=tmp_path / "out", **OPTIONS)
    assert type(in_transformers(tmp_path / "out")).__name__ == "GraniteMoeForCausalLM"
    assert (
        divergence(result) == calibrant.compare(folder, tmp_path / "out", OPTIONS["eval_data"]).outputs[0].kl_divergence
    )


def test_experts_that_no_runtime_loads_packed_are_refused_with_the_way_round(tmp_path):
    folder = saved(tmp_path, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16)
    with pytest.raises(CalibrantError, match="Most of this model's weights are experts") as refusal:
        calibrant.quantize(folder, **OPTIONS)
    patterns = re.findall(r"--exclude '(\S+)'", str(refusal.value))
    assert set(calibrant.quantize(folder, exclude=patterns, **OPTIONS).plan.types.values()) == {"int4"}
