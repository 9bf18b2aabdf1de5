"""The commands. Their docstrings are the help."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import calibrant
from calibrant.cli.options import Output, Reading, Running, Switch, as_method, as_shard
from calibrant.cli.terminal import print_document, print_json, say
from calibrant.errors import printable
from calibrant.files import check_outputs

CHECK_FAILED = 1
_READING, _RUNNING = Reading(), Running()


def quantize(
    model: Path,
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
    exclude: Annotated[list[str] | None, Parameter(negative=())] = None,
    recipe: Path | None = None,
    eval_data: Path | None = None,
    min_sqnr: float | None = None,
    verify: bool = True,
    report: Path | None = None,
    save_plan: Path | None = None,
    json: Switch = False,
    reading: Reading = _READING,
    running: Running = _RUNNING,
) -> int:
    """Quantize a float ONNX model, and verify the result.

    Parameters
    ----------
    model
        The float model. It is never changed.
    output
        The quantized model to write.
    data
        Samples: a file or folder of arrays, images or text.
    stats
        A .calib file or a TensorRT cache, in place of observing data.
    plan
        Replay a saved plan.
    target
        onnxruntime (the default), tensorrt, openvino or qnn.
    method
        auto (the default), minmax, percentile, percentile:99.99, batch-percentile, moving-average, entropy or mse.
    weights
        int8 (the default), uint8, int16, int4 or fp8.
    activations
        auto (the default), uint8, int8, uint16, int16, fp8, dynamic or none.
    granularity
        Of weight scales: channel, tensor or block.
    block_size
        Weights that share a scale; 64 for int4 by default.
    symmetric_weights
        By default only uint8 and int4 weights are affine.
    reduce_range
        7-bit weights, or the full 8 bits. The default is nearly as fine as 8 bits, and safe on every CPU.
    exclude
        Leave in float what this name, glob or operator matches; may be repeated.
    recipe
        A JSON or TOML file of settings and rules.
    eval_data
        Samples to verify on. By default a few batches of --data are held out.
    min_sqnr
        Widen the fewest layers that reach this many dB; exit 1 if that cannot be done.
    verify
        Measure accuracy, latency and kernels.
    report
        Also write an HTML page that explains the result.
    save_plan
        Also write the plan, for --plan.
    json
        Print the result as JSON.
    """
    check_outputs([output, report, save_plan], [model, data, stats, plan, recipe, eval_data])
    result = calibrant.quantize(
        model,
        reading.data(data),
        stats=stats,
        plan=plan,
        target=target,
        recipe=recipe,
        method=as_method(method),
        weights=weights,
        activations=activations,
        granularity=granularity,
        block_size=block_size,
        symmetric_weights=symmetric_weights,
        reduce_range=reduce_range,
        exclude=exclude or (),
        eval_data=reading.data(eval_data),
        min_sqnr=min_sqnr,
        verify=verify,
        **running.arguments(),
    )
    check_outputs([report, save_plan], result._inputs)
    result.save(output)
    if save_plan:
        result.plan.save(save_plan)
    if report:
        result.report(report)
    print_json(result.to_dict() | {"output": str(output)}) if json else print(result)
    say("wrote", ", ".join(str(path) for path in (output, save_plan, report) if path))
    return CHECK_FAILED if result.budget_met is False else 0


def calibrate(
    model: Path,
    /,
    *,
    data: Path,
    output: Output,
    rows: int = 1024,
    shard: str = "1/1",
    resume: Switch = False,
    reading: Reading = _READING,
    running: Running = _RUNNING,
) -> None:
    """Observe a model on data, and save statistics that serve any target and method.

    Parameters
    ----------
    model
        The float model.
    data
        Samples: a file or folder of arrays, images or text.
    output
        The .calib file to write.
    rows
        Rows of each layer's input to keep for the method auto. They are pieces of your data; 0 keeps none.
    shard
        I/N: observe every Nth batch, starting with the Ith, counted from 1.
    resume
        Go on from the checkpoint that an interrupted run left beside the output.
    """
    from calibrant.backends.onnx.load import load

    part, source, checkpoint = as_shard(shard), load(model), output.with_name(f"{output.name}.checkpoint")
    check_outputs([output, checkpoint], [*source.files, data])
    stats = calibrant.calibrate(
        source, reading.data(data), rows=rows, shard=part, checkpoint=checkpoint, resume=resume, **running.arguments()
    )
    stats.save(output)
    checkpoint.unlink(missing_ok=True)
    print(f"{len(stats)} tensors from {len(stats.batches)} batches")
    if rows:
        say(
            "note",
            "The file holds sampled rows of activations, which are pieces of your data. --rows 0 leaves them out.",
        )
    say("wrote", str(output))


def merge(*files: Path, output: Output) -> None:
    """Merge the statistics of several shards.

    Parameters
    ----------
    files
        The .calib files, all of one model.
    output
        The .calib file to write.
    """
    from calibrant.pipeline.merge import merge_files

    check_outputs([output], [])
    stats = merge_files(files)
    stats.save(output)
    print(f"{len(stats)} tensors from {len(stats.batches)} batches")
    say("wrote", str(output))


def compare(
    float_model: Path,
    quantized_model: Path,
    /,
    *,
    data: Path,
    target: str = "onnxruntime",
    report: Path | None = None,
    provider: Annotated[list[str] | None, Parameter(negative=())] = None,
    json: Switch = False,
    reading: Reading = _READING,
) -> None:
    """Measure any tool's quantized model against the float one.

    Parameters
    ----------
    float_model
        The reference.
    quantized_model
        The model to judge.
    data
        Samples to run both on.
    target
        The runtime that the quantized model is meant for.
    report
        Also write an HTML page that shows where the error comes from.
    provider
        An ONNX Runtime execution provider; may be repeated.
    json
        Print the result as JSON.
    """
    from calibrant.backends.onnx.load import load

    first, second = load(float_model), load(quantized_model)
    check_outputs([report], [*first.files, *second.files, data])
    comparison = calibrant.compare(first, second, reading.data(data), target=target, providers=provider)
    if report:
        comparison.report(report)
    print_json(comparison.to_dict()) if json else print(comparison)


def inspect(file: Path, /, *, json: Switch = False) -> None:
    """Show what is in a .calib file, a plan, a TensorRT cache or an ONNX model.

    Parameters
    ----------
    file
        The file.
    json
        Print it as JSON.
    """
    from calibrant.pipeline.inspection import inspect_file

    (print_json if json else print_document)(inspect_file(file))


def export(
    stats: Path,
    /,
    *,
    format: Literal["tensorrt", "onnxruntime"],
    output: Output,
    method: str | None = None,
    tensorrt_version: Annotated[str, Parameter(alias="--trt-version")] = "8601",
    algorithm: Literal["entropy", "entropy2", "minmax"] | None = None,
) -> None:
    """Write statistics as a TensorRT cache, or as ONNX Runtime's tables.

    Parameters
    ----------
    stats
        The .calib file.
    format
        The format to write.
    output
        The cache file, or the folder for the tables.
    method
        As for quantize, except auto. By default entropy for TensorRT, and minmax for ONNX Runtime.
    tensorrt_version
        The version in the cache's header, as in 10.3.0 or 100300. TensorRT ignores a cache of another version.
    algorithm
        The calibrator that the header names. By default minmax for that method, otherwise entropy2.
    """
    from calibrant.interop import onnxruntime, tensorrt

    if format == "onnxruntime":
        onnxruntime.write_calibration_table(stats, output, as_method(method) or "minmax")
    else:
        check_outputs([output], [stats])
        kind = algorithm and tensorrt.CalibrationAlgoType(("entropy", "entropy2", "minmax").index(algorithm) + 1)
        tensorrt.to_cache(stats, as_method(method) or "entropy", algorithm=kind, version=tensorrt_version).save(output)
    say("wrote", str(output))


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
    from calibrant.backends.onnx.describe import describe
    from calibrant.backends.onnx.load import load
    from calibrant.backends.onnx.normalize import flattened
    from calibrant.measure.goldens import check_model, update_goldens

    network = describe(flattened(load(quantized_model).model))
    if update:
        print(f"{update_goldens(network, str(quantized_model), expected)} goldens written")
        return 0
    count, failures = check_model(network, str(quantized_model), expected)
    print(
        "\n".join(["FAILED", *(f"- {printable(line)}" for line in failures)]) if failures else f"{count} tensors match"
    )
    return CHECK_FAILED if failures else 0


ALL: tuple[Callable[..., int | None], ...] = (quantize, calibrate, merge, compare, inspect, export, check)
