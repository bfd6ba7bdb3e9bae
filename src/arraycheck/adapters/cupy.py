"""CuPy."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import cupy

from ..core.blocks import Index
from ..core.dtypes import DType
from ..core.partial import Partial
from ..core.parts import Part, complete
from ..core.refusals import UnsupportedError
from ..core.stats import Description
from ..kernels import cuda
from ..kernels.buffers import Buffer
from .base import Adapter, Blocks
from .numpy import dtype_of

if TYPE_CHECKING:
    from ..tracing.hooks import Hooks


class CuPyAdapter(Adapter):
    """Works on the array's own device, whichever is current."""

    name = "cupy"

    def handles(self, cls: type) -> bool:
        return issubclass(cls, cupy.ndarray)

    def dtype(self, x: Any) -> str:
        return dtype_of(x.dtype).name

    def device(self, x: Any) -> str:
        return f"gpu:{x.device.id}"

    def bits(self, x: Any) -> Any:
        return cupy.ascontiguousarray(x).view(f"i{dtype_of(x.dtype).part_bytes}")

    def _blocks(self, x: Any) -> Blocks:
        return blocks_of(self._gpu_memory(x, dtype_of(x.dtype)))

    def _hooks(self) -> "Hooks":
        from .cupy_hooks import HOOKS

        return HOOKS

    def _shortcut(self, x: Any, wanted: int) -> tuple[Description, Partial] | None:
        try:
            dtype = dtype_of(x.dtype)
        except UnsupportedError:
            return None
        part = cuda.read(self._gpu_memory(x, dtype), wanted)
        if part is None:
            return None
        return Description(self.name, self.device(x), dtype.name, x.shape), complete([part], wanted)

    def _gpu_memory(self, x: Any, dtype: DType) -> cuda.GpuMemory:
        # As for any operation of CuPy's, the array is taken to be ready on the current stream.
        data = x.data
        stream = cupy.cuda.get_current_stream(data.device_id).ptr
        buffer = Buffer(data.ptr, x.shape, x.strides, dtype, x)
        return cuda.GpuMemory(buffer, data.device_id, stream, cupy.cuda.runtime.is_hip)

    def _read_on_device(self, x: Any, dtype: DType, wanted: int) -> Iterable[Part]:
        with x.device:
            return list(super()._read_on_device(x, dtype, wanted))


def read_on_core(memory: cuda.GpuMemory, wanted: int) -> Iterable[Part]:
    """Read the memory of a library that has no functions for the core to call."""
    from ..core.reduction import Means, reduce

    dtype = memory.buffer.dtype
    means = Means(bits=lambda x: cupy.ascontiguousarray(x).view(f"i{dtype.part_bytes}"))
    with _viewed(memory) as x:
        return list(reduce(x, dtype, wanted, means))


def blocks_of(memory: cuda.GpuMemory) -> Blocks:
    """Give the elements of any library's GPU memory, for a dump."""

    def fetch(index: Index) -> Any:
        with _viewed(memory) as x:
            return x[index].get()

    return memory.buffer.shape, fetch


@contextlib.contextmanager
def _viewed(memory: cuda.GpuMemory) -> Iterator[Any]:
    """View the bits of `memory` as a CuPy array, with its device and stream current."""
    from ..kernels.cuda import streams

    pointer, shape, strides, dtype, owner = memory.buffer
    # Only the bits are used, so any dtype of the right size will do.
    stand_in = {"bool": "?", "complex128": "c16"}.get(dtype.name, f"i{dtype.itemsize}")
    spans = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    before, size = -sum(min(s, 0) for s in spans), sum(map(abs, spans)) + dtype.itemsize
    with cupy.cuda.Device(memory.device):
        whole = cupy.cuda.UnownedMemory(pointer - before, size, owner, memory.device)
        with streams.current(streams.canonical(memory.stream or 0)):
            yield cupy.ndarray(shape, stand_in, cupy.cuda.MemoryPointer(whole, before), strides)


ADAPTER = CuPyAdapter()
