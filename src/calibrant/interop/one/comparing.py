"""Holds dumps against goldens, as ONE's compare_tensors_all.py does, but lets nothing pass unseen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError, printable
from calibrant.evaluate.goldens import MAX_GOLDEN_BYTES, QUANTIZED_FIELDS, mismatches
from calibrant.interop.one.modes import OneMode, as_mode
from calibrant.support.files import PathLike

# What is compared, by stage. The other stages have QUANTIZED_FIELDS.
_FIELDS = {"fake_quantization": ("weights",), "record_minmax": ("min", "max")}


def compare(
    test_param: str | Sequence[str], bin_dir: PathLike, source_dir: PathLike, mode: str
) -> dict[str, list[str]]:
    """Compare dumps with their goldens. Gives each case that fails, and all that is wrong with it.

    Args:
        test_param: Triples of model, granularity and dtype, such as "Conv2D_004 channel uint8".
        bin_dir: The folder of the dumps.
        source_dir: The folder that holds expected_outputs.
        mode: One of the seven modes that `run` takes as its stage.
    """
    chosen = as_mode(mode)
    text = test_param if isinstance(test_param, str) else " ".join(test_param)
    words = text.split()
    if not words or len(words) % 3:
        raise CalibrantError(f"test_param needs triples of model, granularity and dtype, not {len(words)} words.")
    failures = {}
    for model, granularity, dtype in zip(words[::3], words[1::3], words[2::3], strict=True):
        case = f"{model}.{granularity}.{dtype}"
        model_folder = f"{model}_config" if chosen.mixed else model
        goldens = Path(source_dir, "expected_outputs", model_folder, granularity, dtype, chosen.stage)
        if found := _compare_dump(Path(bin_dir, f"{case}.{chosen.suffix}"), goldens, chosen):
            failures[case] = found
    return failures


def compare_fake_quantization(tensor: Mapping[str, Any], tensor_name: str, expect_dir: PathLike) -> bool:
    """Whether a dump's tensor has its golden's `weights`. Differences are printed.

    Args:
        tensor: One tensor's fields: a group of an HDF5 dump, or an entry of what `run` gives.
        tensor_name: Its name, which is also that of its golden.
        expect_dir: The folder of goldens.
    """
    return _agrees(tensor, tensor_name, expect_dir, _FIELDS["fake_quantization"])


def compare_record_minmax(tensor: Mapping[str, Any], tensor_name: str, expect_dir: PathLike) -> bool:
    """Whether a dump's tensor has its golden's `min` and `max`. Differences are printed.

    Args:
        tensor: One tensor's fields: a group of an HDF5 dump, or an entry of what `run` gives.
        tensor_name: Its name, which is also that of its golden.
        expect_dir: The folder of goldens.
    """
    return _agrees(tensor, tensor_name, expect_dir, _FIELDS["record_minmax"])


def compare_quantization(tensor: Mapping[str, Any], tensor_name: str, expect_dir: PathLike) -> bool:
    """Whether a dump's tensor has its golden's `weights`, `scale` and `zero_point`. Differences are printed.

    Args:
        tensor: One tensor's fields: a group of an HDF5 dump, or an entry of what `run` gives.
        tensor_name: Its name, which is also that of its golden.
        expect_dir: The folder of goldens.
    """
    return _agrees(tensor, tensor_name, expect_dir, QUANTIZED_FIELDS)


def _agrees(tensor: Mapping[str, Any], name: str, folder: PathLike, fields: Sequence[str]) -> bool:
    file = Path(folder, name.replace("/", "_") + ".json")
    if not file.is_file():
        print(printable(f"{name}: there is no golden {file}"))
        return False
    found = mismatches(name, tensor, file, fields)
    for line in found:
        print(printable(line))
    return not found


def _compare_dump(path: Path, folder: Path, mode: OneMode) -> list[str]:
    import h5py

    goldens = sorted(folder.glob("*.json"))
    if not goldens:
        return [f"nothing was compared: there are no goldens in {folder}"]
    if not path.is_file():
        return [f"nothing was compared: {path} does not exist"]
    found = []
    try:
        with h5py.File(path, "r") as dump:
            for file in goldens:
                tensor = dump.get(file.stem)
                if not isinstance(tensor, h5py.Group):
                    found.append(f"{file.stem}: is missing from the dump")
                elif any(getattr(field, "nbytes", 0) > MAX_GOLDEN_BYTES for field in tensor.values()):
                    raise OSError(f"{file.stem} is larger than the limit of {MAX_GOLDEN_BYTES >> 20} MiB")
                else:
                    found += mismatches(file.stem, tensor, file, _FIELDS.get(mode.stage, QUANTIZED_FIELDS))
    except OSError as error:
        raise CalibrantError(f"{path} is damaged or not an HDF5 dump ({error}). Write it again.") from error
    return found
