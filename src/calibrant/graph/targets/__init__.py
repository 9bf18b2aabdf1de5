"""What each runtime accepts and fuses: one file for each."""

from calibrant.errors import choose
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.circle import CIRCLE
from calibrant.graph.targets.litert import LITERT
from calibrant.graph.targets.onnxruntime import ONNXRUNTIME
from calibrant.graph.targets.openvino import OPENVINO
from calibrant.graph.targets.qnn import QNN
from calibrant.graph.targets.tensorrt import TENSORRT

# Those that `--target` can name. ONE and PyTorch have entry points of their own.
TARGETS = {target.name: target for target in (ONNXRUNTIME, TENSORRT, OPENVINO, QNN, LITERT, CIRCLE)}


def as_target(target: Target | str) -> Target:
    """The target itself, or the one of this name."""
    if isinstance(target, Target):
        return target
    return TARGETS[choose("target", target, TARGETS)]
