"""Says before a run how long it will take, and how much memory and disk it needs.

The time is the run's floating-point operations, at the speed that one product shows on this device, plus the solver's
loop for each weight. Memory is the sum of the largest things that are held at once.
"""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from calibrant.backends.torch.layers import linear
from calibrant.errors import CalibrantError
from calibrant.flow.walk import MEMORY_BUDGET
from calibrant.llm import sensitivity
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.container import MatrixRole, Slot
from calibrant.llm.prompts import LONGEST_PASSAGE
from calibrant.llm.texts import WINDOW
from calibrant.llm.work import WorkFolder
from calibrant.support.parallel import parallel_map
from calibrant.support.progress import announce

# Fitted to runs of 135 million to 1.7 billion weights on a CPU. Those for a GPU are reckoned, and not measured.
_SHARE_OF_PEAK = 0.6  # of a lone product's speed, that the run's products reach with all the work between them
_SECONDS_PER_WEIGHT = 1.5e-7  # on one core: the solver's loop, packing and writing
_SECONDS_PER_MATRIX = 0.12  # on one core: choosing its damping and its feedback
_SECONDS_PER_STREAMED_WEIGHT = 1e-9  # in one pass over the checkpoint
_SECONDS_PER_COLUMN_ON_A_GPU = 4e-4  # of a matrix, whose loop is bound by starting its small operations
_LIBRARIES_BYTES = 1200 << 20  # with what the allocator keeps
_USUAL_EXPERTS = 8  # for each token, where the config has another word for it
_FLOAT = 4


@dataclass(frozen=True)
class Workload:
    """What a run is about to do."""

    slots: Sequence[Slot]  # that are rounded
    walked_tokens: int
    generated_tokens: int
    verified_tokens: int
    weighs: bool  # it takes a backward pass for the sensitivities
    output_bytes: int
    is_copied: bool  # for the runtime that verifies it


def announce_cost(model: CheckpointModel, load: Workload, work: WorkFolder) -> None:
    """Refuses a run that the disk has no room for."""
    finished = work.shards.types()
    left = [slot for slot in load.slots if slot.name not in finished]
    share_left = _weights(left) / (_weights(load.slots) or 1)
    states = 2 * _FLOAT * load.walked_tokens * _width(model)
    needed = (
        load.output_bytes * (share_left + 1 + load.is_copied) + 2 * states
    )  # shards, the file, its copy; two states
    free = shutil.disk_usage(work.draft.parent).free
    smallest_shards = sum(min(option.size for option in slot.options.values()) for slot in left)
    if load.output_bytes + smallest_shards > free:
        raise CalibrantError(
            f"This run needs about {_gigabytes(needed)} beside its output, and {_gigabytes(free)} are free there. "
            "Free some space, or choose an output on another disk."
        )
    announce(
        f"this takes about {_duration(seconds(model, load) * (share_left or 1))} on {model.device}, "
        f"{_gigabytes(peak_bytes(model, load))} of memory and {_gigabytes(needed)} of disk"
    )


def seconds(model: CheckpointModel, load: Workload) -> float:
    device = model.device
    config = model.module.config.get_text_config()
    experts = max((len(each.members) for each in model.experts.values()), default=1)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or _USUAL_EXPERTS
    active = min(chosen / experts, 1)
    matrices = [slot for slot in load.slots if slot.role is not MatrixRole.EMBEDDING]

    def per_token(slot: Slot) -> float:
        return 2 * math.prod(slot.shape) * (active if slot.role is MatrixRole.EXPERT else 1)

    forward = sum(map(per_token, matrices))
    sums = sum(per_token(slot) * _sums_for_each_product(slot) for slot in matrices)
    with_head = forward + 2 * model.vocabulary_size * _width(model)
    passes = 3 * sensitivity.TOKENS * load.weighs + 2 * load.generated_tokens + 2 * load.verified_tokens
    solving = sum(7 * slot.shape[0] * slot.shape[1] ** 2 + slot.shape[1] ** 3 / 3 for slot in load.slots)
    operations = load.walked_tokens * (2 * forward + sums) + passes * with_head + solving

    streamed = _all_weights(model) * (LONGEST_PASSAGE * bool(load.generated_tokens) + 8) * _SECONDS_PER_STREAMED_WEIGHT
    loop = (_weights(load.slots) * _SECONDS_PER_WEIGHT + len(load.slots) * _SECONDS_PER_MATRIX) / device.threads
    if not device.is_cpu:
        loop = sum(slot.shape[1] for slot in load.slots) * _SECONDS_PER_COLUMN_ON_A_GPU
    return operations / (_SHARE_OF_PEAK * _operations_per_second(device)) + loop + streamed / device.threads


def peak_bytes(model: CheckpointModel, load: Workload) -> float:
    """In the host's memory and the device's together."""
    layer = max(sum(each.numel() for each in part.parameters()) for part in model.decoder_layers.values())
    outer = sum(each.numel() for each in model.module.parameters()) - sum(
        each.numel() for part in model.decoder_layers.values() for each in part.parameters()
    )
    widest = max((slot.shape[1] for slot in load.slots), default=0)
    activations = min(2 * _FLOAT * load.walked_tokens * (2 * widest + 3 * _width(model)), MEMORY_BUDGET)
    for_each_thread = 8 * _FLOAT * WINDOW * widest
    walk = _FLOAT * (2 * layer + 3 * widest**2) + activations + model.device.threads * for_each_thread
    logits = _FLOAT * WINDOW * model.vocabulary_size
    head = 3 * _FLOAT * outer + 6 * logits if load.verified_tokens else _FLOAT * outer + model.device.threads * logits
    return _LIBRARIES_BYTES + max(walk, head)


def _sums_for_each_product(slot: Slot) -> float:
    """What the Hessian and the drift cost, as multiples of the matrix's own product. Most inputs have two readers."""
    rows, columns = slot.shape
    return 2 + columns / rows / 2 if rows <= columns / 2 else min(0.75 * columns / rows, 1.5)


def _operations_per_second(device: Device) -> float:
    """Of all threads, in the faster of two tries."""
    size = 768 if device.is_cpu else 4096
    matrix = torch.ones(size, size, device=device.place)
    fastest = math.inf
    for _ in range(2):
        start = time.perf_counter()
        parallel_map(lambda _: float(linear(matrix, matrix)[0, 0]), range(device.threads))
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 * device.threads / fastest


def _weights(slots: Sequence[Slot]) -> int:
    return sum(math.prod(slot.shape) for slot in slots)


def _all_weights(model: CheckpointModel) -> int:
    return sum(map(math.prod, model.files.shapes.values()))


def _width(model: CheckpointModel) -> int:
    return model.module.get_input_embeddings().weight.shape[1]


def _duration(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    if minutes >= 100:
        return f"{minutes / 60:.1f} hours"
    return "a minute or less" if minutes == 1 else f"{minutes} minutes"


def _gigabytes(count: float) -> str:
    return f"{math.ceil(count / 1e8) / 10:.1f} GB"
