"""Plain tensors: which they are, and the path that those of each device take.

A tensor is plain if it is exactly a `Tensor` or a `Parameter`, and its strided memory holds its
values as they are. On the host and on NVIDIA GPUs, those go to a native kernel by their addresses.
On other devices, or if the CUDA kernel cannot run, they go to `operators`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...core.dtypes import DTYPES
from ...core.partial import Partial
from ...core.readings import Need, Reading
from ...core.stats import Description
from ...kernels import cpu, cuda, settings
from ...kernels.buffers import ALIGNMENT
from ..batches import Batch, DescribedLayout, Layouts, PlainMemory, gather

PLAIN = (torch.Tensor, torch.nn.Parameter)

_PLAIN_SET = frozenset(PLAIN)
_layouts = Layouts()


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Name a dtype as `Stats.dtype` does."""
    return str(dtype).removeprefix("torch.")


def device_name(x: torch.Tensor) -> str:
    """Name the device of a tensor as `Stats.device` does."""
    if x.is_cpu:
        return "cpu"
    return f"gpu:{x.get_device()}" if x.is_cuda else str(x.device)


def current_stream(device: int) -> int:
    """Return the stream on which a GPU's tensors are taken to be ready, as by any operation."""
    return int(torch.cuda.current_stream(device).cuda_stream)


def is_jit_tracing() -> bool:
    """Whether `torch.jit.trace` is on. Sizes are then tensors, so `find_memory` must not run."""
    return bool(torch.jit.is_tracing())


def find_memory(x: Any) -> PlainMemory | None:
    """Return the layout and address of a tensor whose memory holds its values as they are.

    This runs for each leaf of a model, so it asks PyTorch as little as it can.
    """
    if type(x) not in _PLAIN_SET:
        return None
    try:
        address = x.data_ptr()
        key = x.dtype, x.shape, x.stride(), x.is_cuda, x.get_device(), address % ALIGNMENT
        storage = x.untyped_storage()
    except RuntimeError:  # it is sparse, nested, on a lazy device, or a wrapper of `torch.func`
        return None
    layout = _layouts.get(key) or _layouts.add(key, _describe(x, address))
    if layout is None or x.is_neg() or (layout.is_complex and x.is_conj()):
        return None
    offset = x.storage_offset() * layout.itemsize
    # Meta tensors and autograd's zeros have null storage, and FSDP shrinks that of a parameter.
    has_memory = address > offset and offset + layout.span <= storage.nbytes()
    return (layout, address, storage) if has_memory else None


def _describe(x: torch.Tensor, address: int) -> DescribedLayout | None:
    dtype = DTYPES.get(dtype_name(x.dtype))
    if dtype is None or dtype.bits < 8 or not x.numel() or x.is_meta:
        return None
    description = Description("torch", device_name(x), dtype.name, tuple(x.shape))
    strides = tuple([stride * dtype.itemsize for stride in x.stride()])
    gpu = x.get_device() if x.is_cuda and torch.version.hip is None else None
    layout = DescribedLayout(description, dtype, strides, address, gpu)
    return None if x.is_cpu and not cpu.takes(layout) else layout


def read_now(x: Any, wanted: int) -> tuple[Description, Partial] | None:
    """Read one plain tensor on its device's kernel, or return None if there is none."""
    place = find_memory(x) if settings.kernel_choice() == "auto" and not is_jit_tracing() else None
    if place is None or (wanted and not place[0].dtype.is_float):
        return None
    layout, address, _ = place
    partial = None
    if layout.gpu is not None:
        partial = cuda.read_now(layout.gpu, layout, address, current_stream(layout.gpu))
    elif layout.description.device == "cpu":
        (partial,) = cpu.read([layout], [address], wanted).partials()
    return None if partial is None else (layout.description, partial)


def start_kernel(batch: Batch, wanted: int) -> Reading | None:
    """Begin to read a batch on its device's native kernel, or return None if there is none."""
    first = batch.layouts[0]
    if settings.kernel_choice() != "auto":
        return None
    if first.gpu is not None:
        return cuda.start(first.gpu, batch.layouts, batch.addresses, current_stream(first.gpu))
    if first.description.device == "cpu":
        return cpu.read(batch.layouts, batch.addresses, wanted)
    return None


class _Tensors(Batch):
    def start(self, wanted: int, need: Need) -> Reading:
        reading = start_kernel(self, wanted)
        if reading is None:
            from . import operators

            reading = operators.start(self.arrays, self.layouts, wanted, need)
        return reading


def batches(tensors: Sequence[Any]) -> list[Batch]:
    """Batch the plain tensors by device."""
    if not settings.kernels_allowed() or is_jit_tracing():
        return []
    return gather(_Tensors, tensors, find_memory)
