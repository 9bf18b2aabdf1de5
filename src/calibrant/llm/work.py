"""`WorkFolder`: the folder beside the output that holds what a run has finished, so that a killed one can go on."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import filelock
import numpy as np

from calibrant.core.algorithms.row_feedback import RowFeedback
from calibrant.core.numerics.arrays import Array
from calibrant.errors import CalibrantError, warn
from calibrant.llm.shards import Shards
from calibrant.support.files import atomic_write, check_version, read_json, remove, remove_leftovers, write_text

FORMAT_VERSION = 2
_SUFFIX = ".unfinished"
_JOB = "job.json"
_LOCK = "lock"

Arrays = Mapping[str, np.ndarray]


class WorkFolder:
    """What a run has finished. Each file is renamed into place, so it is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.shards = Shards(folder / "parts")
        self.draft = folder / "draft"  # the whole model, while it is verified
        self.template = folder / "template.gguf"  # where llama.cpp's converter writes one
        self.scratch = folder / "scratch"  # for what a killed run need not keep

    def save(self, name: str, arrays: Arrays) -> None:
        with atomic_write(self._file(name)) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @contextmanager
    def opened(self, name: str) -> Iterator[Arrays | None]:
        """What was saved under this name, if anything. Each array is read when it is looked up."""
        if not self._file(name).exists():
            yield None
            return
        with np.load(self._file(name)) as arrays:
            yield arrays

    def once(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """What `make` gives, or what it gave in the run that is resumed."""
        with self.opened(name) as saved:
            if saved is not None:
                return dict(saved)
        arrays = make()
        self.save(name, arrays)
        return arrays

    def keep_row_feedback(self, tensor: str, feedback: RowFeedback) -> None:
        """Those of all matrices would not fit in memory."""
        self.save(_row_feedback_name(tensor), feedback.to_arrays())

    def row_feedback(self, tensor: str, place: Callable[[np.ndarray], Array]) -> RowFeedback | None:
        """What was kept for a matrix, if anything, with its arrays put in this place."""
        with self.opened(_row_feedback_name(tensor)) as saved:
            if saved is None:
                return None
            return RowFeedback(saved["order"], place(saved["directions"]), place(saved["shares"]))

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.npz"


def _row_feedback_name(tensor: str) -> str:
    return f"rows of {quote(tensor, safe='')}"


@contextmanager
def working_on(output: Path, job_digest: str, resume: bool) -> Iterator[WorkFolder]:
    """The folder is removed once the block succeeds, or if it fails before any tensor is finished."""
    folder = output.with_name(output.name + _SUFFIX)
    if folder.exists() and not (folder / _LOCK).is_file():
        raise CalibrantError(f"{folder} is in the way of this run's work folder. Move it, or choose another output.")
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise CalibrantError(f"Another run is writing {output}. Wait for it, or choose another output.") from error
    with lock:
        folder.chmod(0o700)  # it holds activations of the user's text
        _begin(folder, job_digest, resume)
        remove_leftovers(output)
        work = WorkFolder(folder)
        try:
            yield work
        except CalibrantError:
            if not work.shards.types():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


def _begin(folder: Path, job_digest: str, resume: bool) -> None:
    """An earlier run of this job goes on. That of another is kept, if it has finished any tensor."""
    work = WorkFolder(folder)
    earlier = read_json(folder / _JOB) if (folder / _JOB).exists() else None
    if earlier is not None:
        check_version(earlier.get("format_version"), FORMAT_VERSION, folder / _JOB)
        if earlier.get("job") == job_digest:
            for leftover in [work.draft, work.scratch, *folder.rglob(".*.partial")]:
                remove(leftover)
            return
        if resume or work.shards.types():
            raise CalibrantError(
                f"The unfinished run in {folder} had another model, other data, other settings or another version of "
                "Calibrant. Repeat its command to finish it, or delete that folder to start again."
            )
    if resume:
        warn(f"There is no unfinished run in {folder}, so this one starts from the beginning.")
    (folder / _JOB).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if entry.name != _LOCK:
            remove(entry)
    write_text(folder / _JOB, json.dumps({"format_version": FORMAT_VERSION, "job": job_digest}))
