"""Working on a stream that another library owns."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import cupy

from . import LEGACY_STREAM

if not hasattr(cupy.cuda.Stream, "from_external"):
    _problem = f"version 14 or newer is needed, and this is {cupy.__version__}"
    raise ImportError(_problem)


class _Foreign(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def canonical(handle: int) -> int:
    """Return one of the default stream's two handles for both."""
    return 0 if handle == LEGACY_STREAM else handle


@contextlib.contextmanager
def current(handle: int) -> Iterator[None]:
    """Have CuPy queue its work on a stream of the current device."""
    previous = cupy.cuda.get_current_stream()
    if previous.ptr == handle:
        yield
        return
    # Leaving ``with stream:`` would not bring back a stream that was chosen with `use`.
    cupy.cuda.Stream.from_external(_Foreign(handle)).use()
    try:
        yield
    finally:
        previous.use()


def refuse_capture(handle: int) -> None:
    """Raise if a stream of the current device is recording a graph, which is left unharmed."""
    if cupy.cuda.runtime.streamIsCapturing(handle):
        msg = (
            "cannot check an array while its CUDA stream is being captured, since captured work "
            "does not run; check it after the graph has been launched"
        )
        raise ValueError(msg)
