"""`Device`: where a language model is run and solved, and with how many threads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from calibrant.core.numerics.arrays import product
from calibrant.errors import CalibrantError
from calibrant.support.parallel import even_slices, parallel_map, thread_pool, usable_cores

_NAME = re.compile(r"cpu|mps|cuda(:(0|[1-9][0-9]{0,3}))?")
_WEIGHTS_IN_CACHE = 1 << 18  # of a matrix, which one thread widens and multiplies
_FEWEST_OUTPUTS = 128  # of such a tile, for the product's speed


@dataclass(frozen=True)
class Device:
    """Activations wait in the host's memory. Only the work at hand is on the device."""

    place: torch.device
    threads: int
    has_bfloat16: bool = False  # products in it are faster than in float32

    @classmethod
    def named(cls, name: str | None = None, workers: int | None = None) -> Device:
        """As `--device` and `--workers` give it. One that this machine lacks is refused."""
        name = "cpu" if name is None else str(name)
        if not _NAME.fullmatch(name):
            raise CalibrantError(f"There is no device {name!r}. Choose from cpu, cuda, cuda:N and mps.")
        if name == "cpu":
            return cls(torch.device(name), workers or usable_cores())
        if workers is not None:
            raise CalibrantError(f"--workers counts a CPU's threads, and {name} needs none. Leave out one of the two.")
        if name == "mps":
            if not torch.backends.mps.is_available():
                raise _missing(name, "finds no GPU of Apple's")
            return cls(torch.device(name), threads=1)
        count = torch.cuda.device_count()
        index = int(name.partition(":")[2] or 0)
        if index >= count:
            raise _missing(
                name, f"finds {count} CUDA GPUs" if torch.backends.cuda.is_built() else "is built without CUDA"
            )
        with torch.cuda.device(index):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(torch.device("cuda", index), threads=1, has_bfloat16=has_bfloat16)

    @property
    def is_cpu(self) -> bool:
        return self.place == torch.device("cpu")

    def __str__(self) -> str:
        return f"{self.threads} core{'s' * (self.threads > 1)}" if self.is_cpu else str(self.place)

    @contextmanager
    def working(self) -> Iterator[None]:
        """On a CPU, each operation gets one thread and tasks run side by side, so sums do not depend on the cores."""
        usual_threads = torch.get_num_threads()
        torch.set_num_threads(1 if self.is_cpu else usual_threads)
        try:
            # A new thread takes that setting on only when it asks for it.
            with thread_pool(self.threads, prepare=torch.get_num_threads):
                yield
        except torch.OutOfMemoryError as error:
            raise CalibrantError(
                f"{self} has no room for one decoder layer and its Hessians. Free it, or choose another --device. "
                "The same command goes on from the last finished layer."
            ) from error
        finally:
            torch.set_num_threads(usual_threads)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """The array on this device, in its own type. On the CPU the two share their memory."""
        array = np.require(array, requirements=["ALIGNED", "WRITEABLE"])
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.place)
        return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array).to(self.place)

    def copy(self, array: np.ndarray) -> torch.Tensor:
        """A contiguous copy on this device, in float32 if the array holds floats."""
        tensor = self.tensor(array)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def linear(self, given: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """One linear layer's product in float32, on all cores. The matrix may be as it is stored."""
        if not self.is_cpu:
            return functional.linear(given, matrix.float())
        columns = given.detach().reshape(-1, matrix.shape[1]).T.contiguous()  # for few rows, this way round is faster
        most = max(_WEIGHTS_IN_CACHE // matrix.shape[1], _FEWEST_OUTPUTS, columns.shape[1])  # each tile reads them all
        tiles = parallel_map(lambda tile: product(matrix[tile].float(), columns).T, even_slices(len(matrix), most))
        return torch.cat(tiles, dim=1).contiguous().reshape(*given.shape[:-1], len(matrix))

    def rough_linear(self, given: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """The same product for estimates and for sampling, where bfloat16 is enough. It passes gradients on."""
        if self.has_bfloat16:
            return functional.linear(given.bfloat16(), matrix.bfloat16()).float()
        return functional.linear(given, matrix.float()) if given.requires_grad else self.linear(given, matrix)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous array, which on the CPU shares the tensor's memory."""
    return tensor.contiguous().cpu().numpy()


def _missing(name: str, cause: str) -> CalibrantError:
    return CalibrantError(
        f"The device {name} is not available: PyTorch {torch.__version__} {cause}. Install a build for your GPU, "
        "choose another --device, or leave it out to use the CPU."
    )
