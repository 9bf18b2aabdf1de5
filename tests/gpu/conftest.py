"""`make gpu` runs this folder on a GPU. Without one, a stand-in takes its place."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from calibrant.llm.checkpoint.device import Device
from tests.gpu.stand_in import PLACE, StandInGpu

REAL = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@pytest.fixture
def gpu(monkeypatch):
    """Its `name` is for `device=`, and its `place` for tensors. Both work within `running()`."""
    if REAL:
        return SimpleNamespace(name=REAL, place=torch.device(REAL), running=_measuring_the_real_one)
    named = Device.named
    stand_in = Device(PLACE, threads=1, has_bfloat16=True)
    monkeypatch.setattr(Device, "named", lambda name=None, workers=None: stand_in if name else named(name, workers))
    return SimpleNamespace(name="cuda", place=PLACE, running=StandInGpu)


@contextmanager
def _measuring_the_real_one():
    if REAL != "cuda":
        yield None
        return
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    used = SimpleNamespace()
    yield used
    used.peak_bytes = torch.cuda.max_memory_allocated() - before
