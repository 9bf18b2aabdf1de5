"""`CalibrationDataProvider`: a policy's observations, as the tuples that its exported module takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from calibrant.errors import CalibrantError, suggestion


class CalibrationDataProvider:
    """Yields `batch["observation"][key]` for each key, on `device`, for at most `num_calibration_steps` batches.

    Args:
        dataloader: Batches of `{"observation": {key: tensor}}`. It is read anew on each pass.
        observation_keys: The observations that the model takes, in the order of its arguments.
        num_calibration_steps: The most batches to yield. No further one is fetched.
        device: Where the tensors are put. By default the CPU.
    """

    def __init__(
        self,
        dataloader: Iterable[Mapping[str, Any]],
        observation_keys: Sequence[str],
        num_calibration_steps: int = 128,
        device: torch.device | str | None = None,
    ) -> None:
        if not hasattr(num_calibration_steps, "__index__") or num_calibration_steps < 1:
            raise CalibrantError(
                f"num_calibration_steps must be a whole number of at least 1, not {num_calibration_steps!r}."
            )
        if isinstance(observation_keys, str):
            observation_keys = [observation_keys]
        self.dataloader: Iterable[Mapping[str, Any]] = dataloader
        self.observation_keys: list[str] = list(observation_keys)
        self.num_calibration_steps: int = num_calibration_steps
        self.device: torch.device = torch.device("cpu" if device is None else device)
        if not self.observation_keys:
            raise CalibrantError("observation_keys is empty. Name the observations that the model takes, in order.")

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        index = -1
        for index, batch in enumerate(islice(self.dataloader, self.num_calibration_steps)):
            observation = _entry(batch, "observation", f"Batch {index}")
            where = f"The observation of batch {index}"
            yield tuple(self._tensor(observation, key, where) for key in self.observation_keys)
        if index < 0:
            raise CalibrantError("The dataloader is empty, or was used up. Give one that yields at least one batch.")

    def _tensor(self, observation: Any, key: str, where: str) -> torch.Tensor:
        value = _entry(observation, key, where)
        try:
            return torch.as_tensor(value).to(self.device)
        except (TypeError, ValueError) as error:
            raise CalibrantError(
                f"{where} holds {type(value).__name__} under {key!r}. Convert it to a tensor."
            ) from error


def _entry(container: Any, key: str, where: str) -> Any:
    if not hasattr(container, "keys"):
        raise CalibrantError(f"{where} is a {type(container).__name__}. It must be a dict with the key {key!r}.")
    known = [str(name) for name in container.keys()]  # noqa: SIM118
    if key not in container:
        raise CalibrantError(f"{where} has no key {key!r}; it has {known}.{suggestion(key, known)}")
    return container[key]
