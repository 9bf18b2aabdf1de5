"""`calibrant compare` and `check`: the commands that judge a quantized model from any tool."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import calibrant
from calibrant.cli.options import Reading, Switch
from calibrant.cli.status import CHECK_FAILED, SUCCESS
from calibrant.cli.terminal import print_json
from calibrant.errors import printable
from calibrant.support.files import check_outputs


def compare(
    float_model: str,
    quantized_model: str,
    /,
    *,
    data: Path,
    target: str | None = None,
    task: str | None = None,
    report: Path | None = None,
    report_samples: bool = True,
    provider: Annotated[list[str] | None, Parameter(negative=())] = None,
    device: str | None = None,
    json: Switch = False,
    reading: Reading = Reading(),
) -> int:
    """Measure any tool's quantized model against the float one; exit 1 if it has collapsed.

    Parameters
    ----------
    float_model
        The reference: a file, a folder or a Hub name.
    quantized_model
        The model to judge.
    data
        Samples to run both on.
    target
        The runtime that an ONNX model is meant for: by default onnxruntime, or tensorrt if it holds fp8.
    task
        What the outputs mean: classification, token-classification, segmentation, detection, embedding, retrieval,
        ranking, regression, language-modelling, transcription, generation, speech or generic. By default it is
        recognised.
    report
        Also write an HTML page that shows where the error comes from.
    report_samples
        Show the samples that changed most in that page. They are pieces of your data.
    provider
        An ONNX Runtime execution provider; may be repeated.
    device
        For a language model: cpu (the default), cuda, cuda:N or mps.
    json
        Print the result as JSON.
    """
    from calibrant.flow.overwriting import protect_inputs
    from calibrant.graph.jobs.opening import input_files_of

    samples = reading.data(data)
    if report:
        check_outputs([report], [*input_files_of(float_model), *input_files_of(quantized_model)])
    protect_inputs([report], [samples])
    comparison = calibrant.compare(
        float_model, quantized_model, samples, target=target, providers=provider, task=task, device=device
    )
    if report:
        comparison.report(report, samples=report_samples)
    if json:
        print_json(comparison.to_dict())
    else:
        print(comparison)
    return CHECK_FAILED if comparison.verdict == "collapsed" else SUCCESS


def check(quantized_model: Path, /, *, expected: Path, update: Switch = False) -> int:
    """Hold the scales, zero points and weights of any Q/DQ model against goldens.

    Parameters
    ----------
    quantized_model
        The model.
    expected
        The folder of goldens.
    update
        Write the goldens from this model.
    """
    from calibrant.evaluate.goldens import check_model, update_goldens
    from calibrant.graph.jobs.backend import as_given, load_model

    network = as_given(load_model(quantized_model)).network
    if update:
        print(f"{update_goldens(network, str(quantized_model), expected)} goldens written")
        return SUCCESS
    count, failures = check_model(network, str(quantized_model), expected)
    if not failures:
        print(f"{count} tensors match")
        return SUCCESS
    print("FAILED")
    for failure in failures:
        print(f"- {printable(failure)}")
    return CHECK_FAILED
