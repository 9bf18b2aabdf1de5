"""What each runtime accepts and fuses: one file for each."""

from calibrant.errors import choose
from calibrant.planning.target import Target
from calibrant.targets.circle import CIRCLE
from calibrant.targets.compressed_tensors import COMPRESSED_TENSORS
from calibrant.targets.gguf import GGUF
from calibrant.targets.litert import LITERT
from calibrant.targets.onnxruntime import ONNXRUNTIME
from calibrant.targets.openvino import OPENVINO
from calibrant.targets.qnn import QNN
from calibrant.targets.tensorrt import TENSORRT

# Those that `--target` can name. ONE and PyTorch have entry points of their own.
TARGETS = {
    target.name: target for target in (ONNXRUNTIME, TENSORRT, OPENVINO, QNN, LITERT, CIRCLE, GGUF, COMPRESSED_TENSORS)
}


def as_target(target: Target | str) -> Target:
    """The target itself, or the one of this name."""
    if isinstance(target, Target):
        return target
    return TARGETS[choose("target", target, TARGETS)]
