"""A checkpoint that is run a stage at a time, against transformers running all of it."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from calibrant import CalibrantError
from calibrant.backends.torch.replay import Replay
from calibrant.core.stats import BatchRecord
from calibrant.data import Batch
from calibrant.flow.gram import GroupInput
from calibrant.flow.spill import Activations
from calibrant.flow.walk import Stream, temporary_store, walk_through
from calibrant.hub import find_folder
from calibrant.llm.checkpoint import generation, recording
from calibrant.llm.checkpoint.activations import find_producer
from calibrant.llm.checkpoint.calls import HIDDEN
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.gradients import backward, tracing
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.recording import sections_of
from tests.llm.checkpoints import GEMMA4

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 24))
SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GATED | {"tie_word_embeddings": True},
    "gemma2": GATED | {"head_dim": 8, "sliding_window": 4},  # masks that differ between blocks, and capped logits
    "mixtral": GATED | {"num_local_experts": 3},  # experts that transformers stacks as it loads them
    "gemma4_text": GATED | GEMMA4,
    "granite": GATED | {"residual_multiplier": 0.3},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},  # attention and MLP side by side
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {},  # the residual is added within the attention
    "falcon": {},  # its linear layers have a class of their own
    "mamba": {"state_size": 4},
}


def saved(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    module = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    module.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return opened(folder), whole


def opened(folder):
    return CheckpointModel(CheckpointFiles(find_folder(folder, checkpoint=True)))


@pytest.fixture(scope="module", params=FAMILIES)
def any_family(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama")


def decoder_layer_inputs(model):
    [(state, context)] = model.enter([TOKENS], model.files.read)
    states = [state]
    for index in range(model.depth):
        with model.loaded(index, model.files.read) as decoder_layer:
            states.append(decoder_layer.run(states[-1], context))
    return states, context


def walk(model, solve):
    """Through all decoder layers. Gives the stream, which then holds the last one's outputs."""
    [(state, context)] = model.enter([TOKENS], model.files.read)

    def solve_section(section, pairs):
        group = section.next_layers
        return solve(group, GroupInput(model.network, group, pairs).gram()) if group else {}

    with temporary_store() as store:
        batch = Batch(BatchRecord(0, 0, 1, "the tokens"), {})
        stream = Stream(batch, Activations(store, state), Activations(store, state))
        for index in range(len(model.decoder_layers)):
            with model.loaded(index, model.files.read) as decoder_layer:
                sections = sections_of(decoder_layer, model.reached_weights, [stream], {0: context}, True)
                walk_through(sections, [stream], solve_section)
    return stream


def layer_inputs(whole, names):
    inputs = {}
    hooks = [
        whole.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0]}))
        for name in names
    ]
    with torch.no_grad():
        whole(torch.tensor(TOKENS))
    for hook in hooks:
        hook.remove()
    return {name: values.flatten(end_dim=-2).numpy() for name, values in inputs.items()}


def test_stages_give_the_whole_models_logits(any_family):
    model, whole = any_family
    expected = whole(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(decoder_layer_inputs(model)[0][-1][HIDDEN], expected, atol=1e-4)
    assert all(parameter.isnan().all() for parameter in model.module.parameters())


def test_each_group_sees_the_input_of_the_model_rounded_so_far(any_family):
    model, _ = any_family
    grams = {}

    def solve(group, gram):
        grams.update({layer.name: gram.gram for layer in group})
        return {layer.name: np.round(layer.matrix() * 8) / 8 for layer in group}

    stream = walk(model, solve)
    np.testing.assert_allclose(stream.exact[HIDDEN], decoder_layer_inputs(model)[0][-2][HIDDEN], atol=1e-4)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(model.files.folder.path, dtype=torch.float32)
    for name in grams:
        weight = rounded.get_submodule(name).weight
        weight.data = torch.round(weight.data * 8) / 8
    assert len(grams) >= 6
    for name, rows in layer_inputs(rounded, grams).items():
        np.testing.assert_allclose(grams[name], rows.T @ rows, rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(("family", "multiplier"), [("llama", 1), ("granite", 0.3)])
def test_the_last_layer_of_a_branch_learns_of_the_residuals_drift(tmp_path, family, multiplier):
    model, _ = saved(tmp_path, family)
    drifts = {}

    def solve(group, gram):
        """Only the first attention gets an error, and so only through the residual does it reach the MLP's sum."""
        drifts[group[0].name] = gram
        factor = 2 if group[0].name.endswith("0.self_attn.o_proj") else 1
        return {layer.name: factor * layer.matrix() for layer in group}

    walk(model, solve)
    states, _ = decoder_layer_inputs(model)
    changed = transformers.AutoModelForCausalLM.from_pretrained(model.files.folder.path, dtype=torch.float32)
    changed.model.layers[0].self_attn.o_proj.weight.data *= 2
    name = "model.layers.0.mlp.down_proj"
    rows = layer_inputs(changed, [name])[name]
    output = changed(torch.tensor(TOKENS), output_hidden_states=True).hidden_states[1].detach().numpy()
    np.testing.assert_allclose(
        drifts[name].output_drift, rows.T @ (states[1][HIDDEN] - output)[0] / multiplier, atol=1e-3
    )


def test_the_walk_runs_each_linear_layer_once_in_each_model(llama, monkeypatch):
    model, _ = llama
    calls = []
    run_layer = Replay.run_layer
    monkeypatch.setattr(Replay, "run_layer", lambda *args: calls.append(args[1].layer) or run_layer(*args))
    walk(model, lambda group, gram: {layer.name: layer.matrix() for layer in group})
    assert list(Counter(calls).values()) == [2] * (2 * 7)


def test_batches_share_a_tape_only_where_it_holds_for_them(any_family, monkeypatch):
    model, _ = any_family
    batches = [TOKENS, TOKENS[:, ::-1].copy(), TOKENS[:, :9]]
    entered = list(model.enter(batches, model.files.read))
    recorded = []
    record = recording.record
    monkeypatch.setattr(recording, "record", lambda *args: recorded.append(args[2]) or record(*args))
    with temporary_store() as store, model.loaded(0, model.files.read) as decoder_layer:
        streams = [
            Stream(Batch(BatchRecord(index, 0, 1, ""), {}), *(Activations(store, state) for _ in "ab"))
            for index, (state, _) in enumerate(entered)
        ]
        contexts = dict(enumerate(context for _, context in entered))
        walk_through(sections_of(decoder_layer, model.reached_weights, streams, contexts, True), streams, lambda *_: {})
        for stream, (state, context) in zip(streams, entered, strict=True):
            np.testing.assert_allclose(stream.rounded[HIDDEN], decoder_layer.run(state, context)[HIDDEN], atol=1e-5)
    assert recorded == ([0, 1, 2] if model.files.config.model_type == "gemma4_text" else [0, 2])


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "mixtral"])
def test_gradients_are_those_of_the_whole_model(tmp_path, family):
    model, whole = saved(tmp_path, family)
    states, context = decoder_layer_inputs(model)
    gradients = None
    traces = {}
    for index in reversed(range(model.depth)):
        with model.loaded(index, model.files.read) as decoder_layer, tracing(decoder_layer):
            gradients, matrices = backward(decoder_layer, states[index], context, gradients, seed=0)
        traces |= matrices
    drawn = traces[model.weight_name(model.head)].gradients.argmin(dim=1)
    functional.cross_entropy(whole(torch.tensor(TOKENS)).logits[0], drawn, reduction="sum").backward()
    expected = {name: each.grad for name, each in whole.named_parameters() if name.endswith("k_proj.weight")}
    if family == "mixtral":
        stack = whole.model.layers[0].mlp.experts.gate_up_proj
        expected["model.layers.0.block_sparse_moe.experts.1.w3.weight"] = stack.grad[1, 48:]
    for name, gradient in expected.items():
        torch.testing.assert_close(traces[name].gradients.T @ traces[name].inputs, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ["input_layernorm", None, "post_attention_layernorm", "mlp.up_proj"]),
        ("gemma2", [None, None, None, "mlp.up_proj"]),  # its norms multiply by 1 + weight
    ],
)
def test_a_gain_goes_only_where_it_changes_nothing(tmp_path, family, expected):
    model, _ = saved(tmp_path, family)
    with model.loaded(0, model.files.read) as decoder_layer:
        groups = decoder_layer.anatomy.groups
        found = [
            find_producer(
                decoder_layer,
                group,
                [*decoder_layer.anatomy.norms, *(name for each in groups[:index] for name in each)],
            )
            for index, group in enumerate(groups)
        ]
    assert found == [name and f"model.layers.0.{name}" for name in expected]


def test_generated_tokens_are_drawn_from_the_whole_models_likeliest(any_family, monkeypatch):
    model, whole = any_family
    monkeypatch.setattr(generation, "_LIKELIEST_TOKENS", 2)
    prompts = [[5, 6, 7], [9, 3, 4]]
    state = torch.get_rng_state()
    texts = generation.continue_prompts(model, prompts, new_tokens=12)
    assert torch.equal(state, torch.get_rng_state())
    assert [text[:3] for text in texts] == prompts
    tokens = torch.tensor(texts)
    likeliest = whole(tokens).logits[:, 2:-1].topk(2).indices
    is_drawn = likeliest == tokens[:, 3:, None]
    assert is_drawn.any(dim=-1).all() and is_drawn[..., 1].any()

    monkeypatch.setattr(generation, "CACHE_BYTES", 0)
    assert generation.continue_prompts(model, prompts, new_tokens=12) == texts


def test_keys_and_values_beyond_the_budget_wait_in_files(llama, monkeypatch):
    sizes = []
    mapped = generation._mapped
    monkeypatch.setattr(
        generation, "_mapped", lambda tensor, folder: sizes.append(tensor.shape[2]) or mapped(tensor, folder)
    )
    monkeypatch.setattr(generation, "CACHE_BYTES", 2 * 2 * 4 * 16 * 5)  # five tokens' in each of two decoder layers
    generation.continue_prompts(llama[0], [[5, 6, 7]], new_tokens=6)
    assert set(sizes) == {6, 7, 8}


def test_what_a_decoder_layer_returns_for_the_next_is_carried(tmp_path, monkeypatch):
    model_class = transformers.models.llama.modeling_llama.LlamaModel
    layer_class = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    forward = layer_class.forward

    def with_memory(self, hidden, memory, **kwargs):
        output = forward(self, hidden + memory, **kwargs)
        return output, output.flip(-1)

    def handing_on(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        memory = torch.zeros_like(hidden)
        rotation = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden, memory = layer(hidden, memory, position_embeddings=rotation)
        return transformers.modeling_outputs.BaseModelOutputWithPast(self.norm(hidden))

    monkeypatch.setattr(layer_class, "forward", with_memory)
    monkeypatch.setattr(model_class, "forward", handing_on)
    model, whole = saved(tmp_path, "llama", num_hidden_layers=3)
    states, _ = decoder_layer_inputs(model)
    assert list(map(len, states)) == [1, 2, 2, 1, 1]
    np.testing.assert_allclose(states[-1][HIDDEN], whole(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)
    stream = walk(model, lambda group, _: {layer.name: layer.matrix() for layer in group})
    np.testing.assert_allclose(stream.rounded[HIDDEN], states[-2][HIDDEN], atol=1e-4)


def test_decoder_layers_that_change_what_they_share_are_refused(llama, monkeypatch):
    block_class = type(llama[1].model.layers[0])
    forward = block_class.forward

    def leaving_a_trace(self, hidden, *args, position_embeddings, **kwargs):
        position_embeddings[0].mul_(0.5)
        return forward(self, hidden, *args, position_embeddings=position_embeddings, **kwargs)

    monkeypatch.setattr(block_class, "forward", leaving_a_trace)
    with pytest.raises(CalibrantError, match="cannot be run one at a time"):
        opened(llama[0].files.folder.path).anatomies  # noqa: B018
