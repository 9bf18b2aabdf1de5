"""4-bit weights in affine blocks of 64, every matrix including the head, beside ONNX Runtime and NNCF."""

from functools import partial

from benchmarks import datasets
from benchmarks.leaderboard import calibrant_command, contest, peer_command
from benchmarks.measuring import perplexity, print_table
from benchmarks.models import MODELS, onnx_path

TOOLS = {
    "Calibrant, nearest": lambda name, _, output: (
        "-m",
        "calibrant",
        "quantize",
        onnx_path(name),
        "-o",
        output,
        "--weights",
        "int4",
        "--no-verify",
    ),
    "Calibrant, with data": lambda *paths: calibrant_command(*paths, "--weights", "int4", "--no-verify"),
    "ORT nearest": partial(peer_command, "ort_int4_nearest"),
    "ORT GPTQ": partial(peer_command, "ort_int4_gptq"),
    "ORT k-quant": partial(peer_command, "ort_int4_k_quant"),
    "NNCF AWQ and scale estimation": partial(peer_command, "nncf_int4"),
}


SLOW_PEERS = ("ORT GPTQ", "ORT k-quant", "NNCF AWQ and scale estimation")


def run(*arguments):
    """The argument +all adds the slow peers."""
    tools = {tool: command for tool, command in TOOLS.items() if "+all" in arguments or tool not in SLOW_PEERS}
    for name in [argument for argument in arguments if argument != "+all"] or ("smollm2", "gpt2"):
        batches, scores, rows = datasets.evaluation(name)[0], {}, []
        for entry in contest(name, tools, tokens=1):
            tool, model, costs = entry.tool, entry.session, entry.costs
            if model is None:
                rows.append([tool, "", "", *costs])
                continue
            scores[tool] = perplexity(model, batches)
            nearest = scores.get("Calibrant, nearest")
            closed = f"{(nearest - scores[tool]) / (nearest - scores['float']):.0%}" if nearest else ""
            rows.append([tool, f"{scores[tool]:.2f}", closed, *costs])
        header = ["tool", "perplexity", "gap closed", "speed, one token", "size", "seconds", "peak GB"]
        print_table(MODELS[name][0], header, rows)
