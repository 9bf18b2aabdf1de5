"""`Runtime`: what a model was verified on."""

from dataclasses import dataclass
from enum import StrEnum


class Execution(StrEnum):
    """How close a model came to running on its target."""

    RUN = "run"  # by the target itself
    SIMULATOR = "simulator"  # by the simulator of the target's maker
    BUILT = "built"  # the target compiled it, and another runtime computed the outputs
    PARSED = "parsed"  # the same, but the target only read it
    SIMULATED = "simulated"  # another runtime computed the outputs, and the target never saw it


_WORDING = {
    Execution.RUN: "run on {}",
    Execution.SIMULATOR: "run on the simulator of {}",
    Execution.BUILT: "built by {} but not run; the accuracy is simulated",
    Execution.PARSED: "parsed by {} but neither built nor run, since no data gave the sizes of its inputs",
    Execution.SIMULATED: "simulated on {}, not run on the target",
}


@dataclass(frozen=True)
class Runtime:
    """What a model was verified on.

    Attributes:
        name: The runtime, with its version.
        execution: What it did with the model.
        is_timed: Whether the time of a run says anything about the target.
        advice: What to install in order to get closer to the target.
    """

    name: str
    execution: Execution
    is_timed: bool = False
    advice: str = ""

    def __str__(self) -> str:
        what_happened = _WORDING[self.execution].format(self.name)
        return f"{what_happened}. {self.advice}" if self.advice else what_happened
