"""The fused kernel in ``backends/cuda``: whether it can take an array, and its launch.

CuPy compiles and launches it, and is imported when the first array on a GPU is met.
"""

import functools
import importlib
import threading
import warnings
from types import ModuleType
from typing import NamedTuple, cast

from ...core.parts import Part
from .. import settings
from ..buffers import Buffer

LEGACY_STREAM = 1  # as CUDA, DLPack and the CUDA array interface all call the default stream


class GpuMemory(NamedTuple):
    """An array on a GPU."""

    buffer: Buffer
    device: int
    stream: int | None  # the one whose queued work gives it its values; None if it has them
    rocm: bool = False


_warned = threading.Lock()  # taken for good by the first to warn


def read(memory: GpuMemory, wanted: int) -> Part | None:
    """Return the reading of `memory`, to be done in a batch. None if the core must do it."""
    if not settings.kernels_allowed():
        return None
    if memory.rocm:
        warn("the device is ROCm")
        return None
    launch = _launcher()
    return None if launch is None else cast("Part | None", launch.read(memory, wanted))


def has_cupy() -> bool:
    """Whether CuPy is there to launch the kernel. If it is there but broken, this warns."""
    return _launcher() is not None


@functools.cache
def _launcher() -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}.launch")
    except Exception as error:  # a broken install can raise anything
        if not (isinstance(error, ModuleNotFoundError) and error.name == "cupy"):
            warn(f"CuPy cannot be used: {error}")
        return None


def warn(reason: str) -> None:
    """Say why the kernel is not used, unless a reason has been given before."""
    if _warned.acquire(blocking=False):
        problem = f"arraycheck's CUDA kernel cannot run, so the slower core is used: {reason}"
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
