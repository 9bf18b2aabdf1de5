"""What a runtime runs for each weighted node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeKernel:
    name: str
    op: str
    integer: bool
    kernel: str  # the operator that the runtime runs; empty if predicted
    reason: str  # why it is not an integer one
