import numpy as np
import onnx

import calibrant
from calibrant.evaluate.latency import next_token_feed
from calibrant.evaluate.timing import TimedCall, latency_of, time_in_turns
from tests.support import build, normal, token_feeds


def timed(*latencies):
    return calibrant.Comparison("m", "onnxruntime", 4, 1, latencies=latencies)


def test_a_noisy_timing_is_a_range_and_no_verdict():
    noisy = timed(latency_of(TimedCall.BATCH, [1] * 5, [1, 1, 2, 4, 4]))
    assert (noisy.warnings, "0.25x to 1.00x" in str(noisy)) == ([], True)
    (warning,) = timed(latency_of(TimedCall.BATCH, [1] * 5, [2] * 5)).warnings
    assert "0.50" in warning
    assert "--activations none" in warning
    assert "--activations none" in str(timed(latency_of(TimedCall.BATCH, [1] * 5, [1] * 5)))


def test_a_slow_model_is_timed_in_fewer_turns(monkeypatch):
    def turns(seconds):
        calls = []
        monkeypatch.setattr("calibrant.evaluate.timing._seconds", lambda run: calls.append(run) or seconds)
        time_in_turns(TimedCall.BATCH, print, print)
        return len(calls) // 2

    assert [turns(seconds) for seconds in (0.001, 0.2, 0.5, 30)] == [30, 5, 2, 1]


def test_a_decoder_is_judged_by_its_generated_tokens():
    assert timed(latency_of(TimedCall.PROMPT, [1], [2]), latency_of(TimedCall.TOKEN, [4], [1])).warnings == []
    assert (
        "each generated token"
        in timed(latency_of(TimedCall.PROMPT, [2], [1]), latency_of(TimedCall.TOKEN, [1], [4])).warnings[0]
    )


def test_a_token_is_timed_with_the_prompt_in_the_cache():
    prompt = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.ones((1, 3), int)}
    prompt |= {"position_ids": np.array([[0, 1, 2]])}
    prompt |= {f"past_key_values.0.{kind}": np.zeros((1, 0, 4)) for kind in ("key", "value")}
    outputs = {"present.0.value": normal(1, 3, 4), "present.0.key": normal(1, 3, 4, seed=1)}
    step = next_token_feed(prompt, outputs)
    assert step["past_key_values.0.key"] is outputs["present.0.key"]
    assert [step[name].tolist() for name in list(prompt)[:3]] == [[[7]], [[1, 1, 1, 1]], [[3]]]


def test_a_decoder_with_a_cache_gets_both_latencies():
    model = build(
        """(int64[N, T] input_ids, int64[N, S] attention_mask, float[N, P, 8] past_key)
        => (float[N, T, 200] logits, float[N, S, 8] present_key) {
            rows = Gather(table, input_ids) logits = MatMul(rows, head) present_key = Concat <axis = 1> (past_key, rows)
        }""",
        table=(200, 8),
        head=(8, 200),
    )
    comparison = calibrant.compare(model, model, token_feeds(2))
    assert [latency["work"] for latency in comparison.to_dict()["latencies"]] == ["prompt", "token"]


def test_a_token_is_timed_in_onnxruntime_genais_layout():
    """Its attention is one operator, which is told the lengths, and its caches leave the size of a head open."""
    model = build(
        """(int64[N, T] input_ids, int64[N, S] attention_mask, float[N, 2, P, D] past_key, float[N, 2, P, D] past_value)
        => (float[N, T, 200] logits, float[N, 2, S, D] present_key, float[N, 2, S, D] present_value) {
            rows = Gather(table, input_ids)
            lengths = ReduceSum <keepdims = 0> (attention_mask, one)
            last = Sub(lengths, one)
            ends = Cast <to = 6> (last)
            shape = Shape <start = 1> (attention_mask)
            longest = Squeeze(shape)
            total = Cast <to = 6> (longest)
            mixed, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
                (rows, rows, rows, past_key, past_value, ends, total)
            logits = MatMul(mixed, head)
        }""",
        table=(200, 32),
        head=(32, 200),
        one=np.array([1]),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    comparison = calibrant.compare(model, model, token_feeds(2))
    assert [latency["work"] for latency in comparison.to_dict()["latencies"]] == ["prompt", "token"]
