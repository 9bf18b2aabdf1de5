"""`calibrant quantize`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import calibrant
from calibrant.cli.options import Output, Reading, Running, Switch
from calibrant.cli.status import CHECK_FAILED, SUCCESS
from calibrant.cli.terminal import print_json, say
from calibrant.errors import CalibrantError
from calibrant.support.files import check_outputs


def quantize(
    model: str,
    /,
    *,
    output: Output,
    data: Path | None = None,
    stats: Path | None = None,
    plan: Path | None = None,
    target: str | None = None,
    method: str | None = None,
    weights: str | None = None,
    activations: str | None = None,
    granularity: str | None = None,
    block_size: int | None = None,
    symmetric_weights: Annotated[bool | None, Parameter(negative="--affine-weights")] = None,
    reduce_range: bool | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    exclude: Annotated[list[str] | None, Parameter(negative=())] = None,
    recipe: Path | None = None,
    eval_data: Path | None = None,
    task: str | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    max_size: str | None = None,
    template: Path | None = None,
    device: str | None = None,
    resume: Switch = False,
    verify: bool = True,
    report: Path | None = None,
    report_samples: bool = True,
    save_plan: Path | None = None,
    json: Switch = False,
    reading: Reading = Reading(),
    running: Running = Running(),
) -> int:
    """Quantize a float model, and verify the result.

    Parameters
    ----------
    model
        The float model: an .onnx, .tflite or .circle file, a folder or a Hub name. It is never changed.
    output
        The quantized model to write: a file, or a folder if the model is one.
    data
        Samples: a file or folder of arrays, images, audio or text.
    stats
        A .calib file or a TensorRT cache, in place of observing data.
    plan
        Replay a saved plan.
    target
        onnxruntime (the default), tensorrt, openvino, qnn, litert, circle, gguf or compressed-tensors. LiteRT,
        Circle and GGUF also follow from the output's suffix.
    method
        auto (the default), minmax, percentile, percentile:99.99, batch-percentile, moving-average, entropy or mse.
    weights
        int8 (the default), uint8, int16, int4 or fp8. For GGUF: f16, q8_0, q6_k, q5_k, q4_k, q3_k, q5_0, q4_0, q4_1,
        q5_1, iq4_nl, iq4_xs, mxfp4, q2_k, iq3_s, iq3_xxs, iq2_s, iq2_xs or iq2_xxs; by default a mix of about 4.5 bits.
        For compressed-tensors: int4 (the default), int8, fp8, nvfp4 or mxfp4.
    activations
        auto (the default), uint8, int8, uint16, int16, fp8, dynamic or none. For compressed-tensors: int8, fp8 or
        nvfp4.
    granularity
        Of weight scales: channel, tensor or block.
    block_size
        Weights that share a scale; 64 for int4 by default.
    symmetric_weights
        By default only uint8 and int4 weights are affine.
    reduce_range
        7-bit weights, or the full 8 bits. The default is nearly as fine as 8 bits, and safe on every CPU.
    input_type
        For LiteRT and Circle: float32, int8, uint8 or int16, or one for each input with commas between them.
    output_type
        Likewise, for the outputs.
    exclude
        Leave in float what this name, glob or operator matches; may be repeated.
    recipe
        A JSON or TOML file of settings and rules.
    eval_data
        Samples to verify on. By default a few batches of --data are held out.
    task
        What the outputs mean: classification, token-classification, segmentation, detection, embedding, retrieval,
        ranking, regression, language-modelling, transcription, generation, speech or generic. By default it is
        recognised.
    min_sqnr
        Widen the fewest layers that reach this many dB; exit 1 unless the samples show that they do.
    max_drop
        The most that the task's metric may fall, as in 0.005, or without --labels the agreement with the float model;
        exit 1 unless the samples show it.
    max_size
        The most that the model may weigh, as in 92MB; exit 1 if that cannot be met.
    template
        For GGUF: a float GGUF file of the same model, from llama.cpp's converter or from the Hub.
    device
        For GGUF and compressed-tensors: cpu (the default), cuda, cuda:N or mps.
    resume
        For GGUF and compressed-tensors: warn if no killed run is there. One that is goes on without this flag too.
    verify
        Measure accuracy, latency and kernels.
    report
        Also write an HTML page that explains the result.
    report_samples
        Show the samples that changed most in that page. They are pieces of your data.
    save_plan
        Also write the plan, for --plan.
    json
        Print the result as JSON.
    """
    from calibrant.api.routing import choose_target
    from calibrant.evaluate.report import check_report_path
    from calibrant.flow.overwriting import protect_inputs
    from calibrant.flow.result import place_for
    from calibrant.llm.formats import CheckpointFormat
    from calibrant.support.archive import check_archive_path

    if save_plan and isinstance(choose_target(target, model, output), CheckpointFormat):
        raise CalibrantError("A language model's file is its own plan. Leave out --save-plan; --json lists the types.")
    outputs = [output, save_plan, report]
    samples = reading.data(data, labelled=eval_data is None)
    eval_samples = reading.data(eval_data)
    _check_side_outputs([save_plan, report], output, model)
    check_report_path(report)
    protect_inputs(outputs, [samples, eval_samples, stats, plan, recipe, template])
    check_archive_path(save_plan)
    result = calibrant.quantize(
        model,
        samples,
        stats=stats,
        plan=plan,
        target=target,
        recipe=recipe,
        method=method,
        weights=weights,
        activations=activations,
        granularity=granularity,
        block_size=block_size,
        symmetric_weights=symmetric_weights,
        reduce_range=reduce_range,
        exclude=exclude or (),
        eval_data=eval_samples,
        task=task,
        min_sqnr=min_sqnr,
        max_drop=max_drop,
        max_size=max_size,
        verify=verify,
        output=output,
        template=template,
        device=device,
        resume=resume,
        input_type=input_type,
        output_type=output_type,
        **running.arguments(),
    )
    check_outputs([report, save_plan], result.inputs)  # now with the model's external data
    written = result.saved_path
    if save_plan:
        save_plan = place_for(save_plan, result.comparison)
        result.plan.save(save_plan)
    if report:
        result.report(report, samples=report_samples)
    if json:
        print_json(result.to_dict() | {"output": str(written)})
    else:
        print(result)
    say("wrote", ", ".join(str(path) for path in (written, save_plan, report) if path))
    return CHECK_FAILED if result.budget_met is False or result.comparison.verdict == "collapsed" else SUCCESS


def _check_side_outputs(paths: list[Path | None], output: Path, model: str) -> None:
    """The model's own output may be a folder, and `quantize` checks it."""
    check_outputs(paths, [model])
    for path in filter(None, paths):
        if path.resolve() in (output.resolve(), Path(f"{output}.data").resolve()):
            raise CalibrantError(f"{path} is given for two outputs. Give each its own path.")
        if path.resolve().is_relative_to(output.resolve()) or output.resolve().is_relative_to(path.resolve()):
            raise CalibrantError(
                f"One of {path} and {output} lies inside the other. The model's folder is replaced whole, and is made "
                "to be published, so give the report and the plan a place outside it."
            )
