"""`calibrant inspect`."""

from pathlib import Path

from calibrant.cli.options import Switch
from calibrant.cli.terminal import print_document, print_json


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

    document = inspect_file(file)
    if json:
        print_json(document)
    else:
        print_document(document)
