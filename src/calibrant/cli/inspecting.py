"""`calibrant inspect`."""

from calibrant.cli.options import Switch
from calibrant.cli.terminal import print_document, print_json


def inspect(file: str, /, *, json: Switch = False) -> None:
    """Show what is in a .calib file, a plan, a TensorRT cache or a model.

    Parameters
    ----------
    file
        The file, or a model's folder or Hub name.
    json
        Print it as JSON.
    """
    from calibrant.graph.jobs.inspection import inspect_file

    document = inspect_file(file)
    if json:
        print_json(document)
    else:
        print_document(document)
