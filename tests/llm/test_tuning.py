"""--effort high, judged by the libraries that read the result."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import calibrant
from calibrant import CalibrantError
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.hub import find_folder
from calibrant.llm import job, prompts, solving, texts, tuning
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.streamed import Changes, streamed
from calibrant.llm.gguf.header import ggml_type
from calibrant.llm.gguf.rescaling import has_float16_scales, with_row_gains
from tests.llm.checkpoints import edit_tensors, hide_llama_cpp, save_checkpoint

SMALL = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 64, "num_hidden_layers": 1}
TOKENS = np.random.default_rng(0).integers(0, 500, (32, 1, 32))
TEXT = {"data": list(TOKENS[:16]), "eval_data": list(TOKENS[16:])}
Q4_0 = TEXT | {"weights": "q4_0", "target": "gguf"}

pytestmark = pytest.mark.filterwarnings("ignore:(NOTICEABLY DIFFERENT|ACCURACY COLLAPSED)")  # the models are random


def with_rows_askew(matrix, *arguments):
    """A random model's errors are plain noise, so it gets some that gains can undo."""
    return round_blocks(matrix * torch.linspace(0.85, 1.15, len(matrix))[:, None], *arguments)


@pytest.fixture(scope="module", autouse=True)
def short(few_tokens):
    with pytest.MonkeyPatch.context() as patch:
        hide_llama_cpp(patch)
        patch.setattr(prompts, "TUNING_TOKENS", 4096)
        patch.setattr(tuning, "_RATE", 0.1)
        patch.setattr(solving, "round_blocks", with_rows_askew)
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer="llama3", **SMALL)


@pytest.fixture(scope="module")
def normal(llama, tmp_path_factory):
    return calibrant.quantize(llama, **Q4_0, output=tmp_path_factory.mktemp("normal") / "model.gguf")


@pytest.fixture(scope="module")
def high(llama, tmp_path_factory):
    return calibrant.quantize(llama, **Q4_0, effort="high", output=tmp_path_factory.mktemp("high") / "model.gguf")


def divergence(result):
    return result.comparison.outputs[0].kl_divergence


def model_of(folder, device=None):
    return CheckpointModel(CheckpointFiles(find_folder(folder, checkpoint=True)), device)


@pytest.mark.parametrize("name", [name for name in GGUF_TYPES if has_float16_scales(name)])
def test_gains_multiply_the_rows_that_gguf_unpacks(name):
    random = np.random.default_rng(0)
    packed = round_blocks(random.normal(0.3, 1, (5, 512)).astype(np.float32), GGUF_TYPES[name]).pack()
    gains = random.uniform(0.7, 1.4, 5).astype(np.float32)
    before, after = (gguf.dequantize(each, ggml_type(name)) for each in (packed, with_row_gains(packed, name, gains)))
    np.testing.assert_allclose(after, before * gains[:, None], atol=1e-2)


def test_the_file_is_closer_to_float_and_differs_only_in_its_scales(normal, high):
    assert divergence(high) < 0.9 * divergence(normal)
    assert "Tuning lowered the KL divergence" in str(high)
    assert high.saved_path.stat().st_size == normal.saved_path.stat().st_size
    for plain, tuned in zip(*(gguf.GGUFReader(each.saved_path).tensors for each in (normal, high)), strict=True):
        if plain.tensor_type.name == "Q4_0":
            plain_records, tuned_records = (each.data.reshape(-1, 18) for each in (plain, tuned))
            assert np.array_equal(plain_records[:, 2:], tuned_records[:, 2:])
            assert not np.array_equal(plain_records, tuned_records)
        else:
            assert np.array_equal(plain.data, tuned.data)


def test_transformers_loads_a_tuned_mixture_of_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = save_checkpoint(tmp_path / "float", "mixtral", None, num_local_experts=2, **SMALL)
    predicted, stored = {}, {}
    for effort in ("normal", "high"):
        output = tmp_path / effort
        calibrant.quantize(
            folder, TEXT["data"], target="compressed-tensors", effort=effort, output=output, verify=False
        )
        stored[effort] = load_file(output / "model.safetensors")
    for name in ("float", "normal", "high"):
        module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        with torch.no_grad():
            predicted[name] = module(torch.tensor(TOKENS[16:, 0])).logits.log_softmax(-1)
    plain, tuned = ((predicted["float"].exp() * (predicted["float"] - predicted[each])).sum() for each in stored)
    assert tuned < 0.8 * plain
    changed = {name for name, tensor in stored["high"].items() if not torch.equal(tensor, stored["normal"][name])}
    assert changed == {name for name in stored["high"] if name.endswith("_scale")}


def test_gains_that_do_harm_are_dropped(llama, normal, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_RATE", 100)
    monkeypatch.setattr(tuning, "_LARGEST_RATE", 1)
    result = calibrant.quantize(llama, **Q4_0, effort="high", output=tmp_path / "model.gguf")
    assert "Tuning did not lower" in str(result)
    assert result.saved_path.read_bytes() == normal.saved_path.read_bytes()


def test_a_run_that_is_stopped_after_tuning_gives_the_same_file_on_any_cores(llama, high, monkeypatch, tmp_path):
    def stop(*arguments):
        raise KeyboardInterrupt

    options = Q4_0 | {"effort": "high", "output": tmp_path / "model.gguf"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "with_accuracy", stop)
        calibrant.quantize(llama, **options, workers=3)
    with pytest.raises(CalibrantError, match="other settings"):
        calibrant.quantize(llama, **options | {"effort": "normal"})
    monkeypatch.setattr(job, "tune", stop)
    assert calibrant.quantize(llama, **options).saved_path.read_bytes() == high.saved_path.read_bytes()


def test_the_passages_are_mostly_new_and_begin_as_a_text_does(llama):
    model = model_of(llama)
    given = texts.given_texts(model, texts.completed(calibrant.Data(TEXT["data"]), model), hold_out=False)
    passages = texts.to_tune_on(model, given.calibration)
    assert passages.shape == (128, 32)
    assert (passages[:, 0] == 0).all()
    calibrated = " ".join(map(str, TOKENS[:16].ravel()))
    assert sum(" ".join(map(str, passage[1:])) in calibrated for passage in passages) == 16


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_logits_and_gradients_are_transformers_own_where_logits_are_large(has_bfloat16, tmp_path):
    def shift_the_head(tensors):
        tensors["lm_head.weight"] += 20

    folder = save_checkpoint(tmp_path, **SMALL)
    edit_tensors(folder, shift_the_head)
    tokens = torch.tensor(TOKENS[:2, 0])
    name = "model.layers.0.self_attn.v_proj"
    own, theirs = (torch.ones(32, requires_grad=True) for _ in range(2))

    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    module.get_submodule(name).register_forward_hook(lambda part, given, output: output * theirs)
    wanted = module(tokens).logits.log_softmax(-1)
    wanted[..., 7].sum().backward()
    model = model_of(folder, Device(torch.device("cpu"), 1, has_bfloat16))
    with streamed(model, Changes(gains={f"{name}.weight": own})) as module, torch.enable_grad():
        got = module(tokens, use_cache=False).logits.log_softmax(-1)
        got[..., 7].sum().backward()
    share = 0.03 if has_bfloat16 else 1e-3
    torch.testing.assert_close(got, wanted, atol=2 * share, rtol=0)
    assert (own.grad - theirs.grad).norm() < share * theirs.grad.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gguf", "effort": "most"}, "Choose from normal, high"),
        ({"target": "gguf", "weights": "mxfp4"}, "have none that are fine enough"),
        ({"target": "compressed-tensors", "weights": "nvfp4"}, "have none that are fine enough"),
        ({"target": "compressed-tensors", "activations": "int8"}, "activations stay float"),
        ({"target": "onnxruntime"}, "is for GGUF and compressed-tensors"),
    ],
)
def test_what_cannot_be_tuned_is_refused(llama, options, message):
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(llama, TEXT["data"], **{"effort": "high"} | options)
