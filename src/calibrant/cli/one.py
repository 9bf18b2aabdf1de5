"""`calibrant one`: Samsung ONE's modes and comparison."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from calibrant.cli.options import Output
from calibrant.cli.status import CHECK_FAILED, SUCCESS
from calibrant.errors import printable
from calibrant.support.files import check_outputs

app = App(name="one", help="Samsung ONE's quantization modes and golden comparison.")


@app.command
def run(
    model: Path,
    /,
    *,
    stage: str,
    output: Output,
    granularity: str | None = None,
    dtype: str | None = None,
    data: Path | None = None,
    config: Path | None = None,
    input_data_format: str | None = None,
    mode: str = "percentile",
    min_percentile: float = 1.0,
    max_percentile: float = 99.0,
    moving_avg_batch: int = 16,
    moving_avg_const: float = 0.1,
    num_threads: int | None = None,
    tf_style_maxpool: Annotated[bool, Parameter(negative=(), alias="--TF-style_maxpool")] = False,
    input_type: Annotated[str | None, Parameter(alias="--input_type")] = None,
    output_type: Annotated[str | None, Parameter(alias="--output_type")] = None,
) -> None:
    """Run one of ONE's seven modes on a model, and write its HDF5 tensor dump or the resulting Circle model.

    Parameters
    ----------
    model
        The float model: a .circle, .tflite or .onnx file.
    stage
        fake_quantization, mixed_fake_quantization, record_minmax, parallel_record_minmax, quantization,
        mixed_quantization or weights_only_quantization.
    output
        The dump to write, or with a name that ends in .circle, the model.
    granularity
        layer or channel.
    dtype
        uint8 or int16; for weights only, int8, int16 or int4.
    data
        Samples, in ONE's HDF5 layout or any other that Calibrant reads.
    config
        A qconf.json.
    input_data_format
        list or dir, for files of raw bytes.
    mode
        percentile or moving_average, of each sample's extremes.
    min_percentile
        Of the samples' minima.
    max_percentile
        Of the samples' maxima.
    moving_avg_batch
        Samples in each group of the moving average.
    moving_avg_const
        The weight of the newest group.
    num_threads
        Samples observed at once: 4 for parallel_record_minmax, otherwise 1.
    tf_style_maxpool
        MaxPool keeps the grid of its input.
    input_type
        What a quantized Circle model takes: uint8, int16 or float32, or a list with commas. By default the dtype.
    output_type
        Likewise, what it gives.
    """
    from calibrant.interop import one

    check_outputs([output], [model, data, config])
    one.run(
        model,
        stage,
        granularity=granularity,
        dtype=dtype,
        data=data,
        config=config,
        output=output,
        data_format=input_data_format,
        mode=mode,
        min_percentile=min_percentile,
        max_percentile=max_percentile,
        moving_avg_batch=moving_avg_batch,
        moving_avg_const=moving_avg_const,
        num_threads=num_threads,
        tf_style_maxpool=tf_style_maxpool,
        input_type=input_type,
        output_type=output_type,
    )


@app.command
def compare(*, test_param: str, bin_dir: Path, source_dir: Path, mode: str) -> int:
    """Compare dumps with goldens, in place of ONE's compare_tensors_all.py. Prints nothing on success.

    Parameters
    ----------
    test_param
        Triples of model, granularity and dtype, in one quoted string.
    bin_dir
        The folder of the dumps.
    source_dir
        The folder that holds expected_outputs.
    mode
        One of the seven.
    """
    from calibrant.interop import one

    failures = one.compare(test_param, bin_dir, source_dir, mode)
    if not failures:
        return SUCCESS
    print("FAILED")
    for case, problems in failures.items():
        print(f"- {printable(case)}")
        for problem in problems:
            print(f"  {printable(problem)}")
    return CHECK_FAILED
