"""`calibrant demo`: the main job on a real model."""

from importlib.resources import files
from pathlib import Path

import calibrant
from calibrant.cli.options import Output
from calibrant.cli.terminal import say
from calibrant.support.files import check_outputs

_MODEL = "Xenova/all-MiniLM-L6-v2"


def demo(*, output: Output | None = None, report: Path | None = None) -> None:
    """Download a small sentence encoder (90 MB), quantize it, and print the evidence.

    Parameters
    ----------
    output
        Keep the quantized model here.
    report
        Also write the HTML report.
    """
    from calibrant.data.hub import companion_file

    check_outputs([output, report], [])
    say("note", f"Fetching {_MODEL} from Hugging Face.")
    model = companion_file(_MODEL, "onnx/model.onnx")
    sentences = files("calibrant.cli").joinpath("demo_sentences.txt").read_text(encoding="utf-8").splitlines()
    result = calibrant.quantize(model, calibrant.Data(sentences, tokenizer=_MODEL), output=output)
    print(result)
    if report:
        result.report(report)
