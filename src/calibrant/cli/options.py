"""Options that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from calibrant.errors import CalibrantError

Output = Annotated[Path, Parameter(name=["--output", "-o"])]
Switch = Annotated[bool, Parameter(negative=())]


@Parameter(name="*", group="Reading data")
@dataclass(frozen=True)
class Reading:
    """
    Parameters
    ----------
    batch_size
        Cut or join the data into batches of this many samples.
    max_batches
        Use only this many batches, drawn from all of the data.
    labels
        The right answers: a table by file name, COCO JSON, one label a sample, a column of the data, or "folders".
    tokenizer
        For text: a tokenizer.json, its folder, or a Hugging Face model name.
    text_column
        The column or key that holds the text or chat, or A,B for a pair of texts.
    text_prefix
        Put before each text, as in "query: ". Give it twice for the two texts of a pair.
    max_length
        Tokens for each text, or each window of a decoder.
    preprocessor
        For images and audio: a preprocessor_config.json, its folder, or a Hugging Face model name; or imagenet.
    mean
        Subtracted from pixels scaled to 0-1, as in 0.485,0.456,0.406.
    std
        Divides them, as in 0.229,0.224,0.225.
    image_size
        As in 224 or 480x640, where the model leaves it open.
    bgr
        Give the model blue first.
    sample_rate
        For audio: the rate in Hz that the model takes, where no config says so.
    frame_length
        For audio, and a model with a state: the samples in each call.
    hop_length
        The samples from one such frame to the next.
    """

    batch_size: int | None = None
    max_batches: int | None = None
    labels: str | None = None
    tokenizer: str | None = None
    text_column: str | None = None
    text_prefix: Annotated[list[str] | None, Parameter(negative=(), allow_leading_hyphen=True)] = None
    max_length: int | None = None
    preprocessor: str | None = None
    mean: str | None = None
    std: str | None = None
    image_size: str | None = None
    bgr: Switch = False
    sample_rate: int | None = None
    frame_length: int | None = None
    hop_length: int | None = None

    def data(self, path: Path | None, labelled: bool = True) -> Any:
        """The `Data` at this path, if there is one. Without `labelled`, --labels is meant for other data."""
        from calibrant.data import Data

        options = asdict(self)
        for name in ("mean", "std", "image_size"):
            options[name] = _numbers(name, options[name])
        if not labelled:
            options["labels"] = None
        return None if path is None else Data(path, **options)


@Parameter(name="*", group="Where it runs")
@dataclass(frozen=True)
class Running:
    """
    Parameters
    ----------
    workers
        Batches observed at once. By default one for each core, up to 8. For GGUF and compressed-tensors, the threads;
        by default one for every core.
    scheduler
        Observe on the Dask cluster at this address.
    provider
        An ONNX Runtime execution provider; may be repeated.
    """

    workers: int | None = None
    scheduler: str | None = None
    provider: Annotated[list[str] | None, Parameter(negative=())] = None

    def arguments(self) -> dict[str, Any]:
        return {"workers": self.workers, "executor": self.scheduler, "providers": self.provider}


def as_shard(text: str) -> tuple[int, int]:
    """The two numbers of "2/8"."""
    index, _, count = text.partition("/")
    if not (index.strip().isdecimal() and count.strip().isdecimal()):
        raise CalibrantError(f"--shard is I/N with I from 1 to N, such as 2/8, not {text!r}.")
    return int(index), int(count)


def _numbers(name: str, text: str | None) -> list[float] | None:
    """The numbers in "0.5,0.5,0.5" or "480x640"."""
    if text is None:
        return None
    parts = text.lower().replace("x", " ").replace(",", " ").split()
    try:
        return [float(part) for part in parts] or None
    except ValueError:
        raise CalibrantError(f"--{name.replace('_', '-')} takes numbers separated by commas, not {text!r}.") from None
