"""`calibrant calibrate`, `merge` and `export`: the commands that write statistics."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import calibrant
from calibrant.cli.options import Output, Reading, Running, Switch, as_shard
from calibrant.cli.terminal import say
from calibrant.support.files import check_outputs

_ONNXRUNTIME_TABLES = ("calibration.json", "calibration.cache", "calibration.flatbuffers")
_TENSORRT_ALGORITHMS = {
    "entropy": "ENTROPY_CALIBRATION",
    "entropy2": "ENTROPY_CALIBRATION_2",
    "minmax": "MINMAX_CALIBRATION",
}


def calibrate(
    model: str,
    /,
    *,
    data: Path,
    output: Output,
    rows: int = 1024,
    shard: str = "1/1",
    resume: Switch = False,
    reading: Reading = Reading(),
    running: Running = Running(),
) -> None:
    """Observe a model on data, and save statistics that serve any target and method.

    Parameters
    ----------
    model
        The float model: a file, a folder or a Hub name.
    data
        Samples: a file or folder of arrays, images, audio or text.
    output
        The .calib file to write.
    rows
        Rows of each layer's input to keep for the method auto. They are pieces of your data; 0 keeps none.
    shard
        I/N: observe every Nth batch, starting with the Ith, counted from 1.
    resume
        Warn if no interrupted run has left a checkpoint. One that is there is gone on from without this flag too.
    """
    from calibrant.flow.overwriting import protect_inputs
    from calibrant.graph.jobs.opening import input_files_of

    part = as_shard(shard)
    samples = reading.data(data)
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    check_outputs([output, checkpoint], input_files_of(model))
    protect_inputs([output, checkpoint], [samples])
    stats = calibrant.calibrate(
        model,
        samples,
        rows=rows,
        shard=part,
        checkpoint=checkpoint,
        resume=resume,
        output=output,
        **running.arguments(),
    )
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
    from calibrant.graph.jobs.calibrate import merge_files

    check_outputs([output], [])  # it may be one of the files, which a running total is added to
    stats = merge_files(files)
    stats.save(output)
    print(f"{len(stats)} tensors from {len(stats.batches)} batches")
    say("wrote", str(output))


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
        check_outputs([output / name for name in _ONNXRUNTIME_TABLES], [stats])
        onnxruntime.write_calibration_table(stats, output, method or "minmax")
    else:
        check_outputs([output], [stats])
        kind = None if algorithm is None else tensorrt.CalibrationAlgoType[_TENSORRT_ALGORITHMS[algorithm]]
        cache = tensorrt.to_cache(stats, method or "entropy", algorithm=kind, version=tensorrt_version)
        cache.save(output)
    say("wrote", str(output))
