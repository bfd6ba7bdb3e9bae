"""PyTorch tensors and modules."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...core.blocks import Index
from ...core.dtypes import DTYPES, DType, dtype_named
from ...core.partial import INF, NAN, Partial
from ...core.parts import Part, by_blocks
from ...core.refusals import UnreadableError, UnsupportedError, type_name
from ...core.stats import Description
from ...core.trees import Children, join
from ...kernels import cpu, cuda
from ...kernels.buffers import Buffer, as_numpy, c_strides
from ..base import Adapter, Blocks, Source
from ..numpy import CONVERSION_BLOCK
from ..sparse import NOT_DENSE
from .sparse import read_sparse

if TYPE_CHECKING:
    from ...reporting.options import Options
    from ...reporting.site import Site
    from ...tracing.hooks import Hooks

_LANES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SUMMED, _MIN_SUMMED = (torch.float32, torch.float64, torch.bfloat16), 1 << 17
_PACKED_FLOAT4 = "float4_e2m1fn_x2"


class TorchAdapter(Adapter):
    """Reads a tensor's memory by its address.

    `Tensor.numpy` would do too, but it leaves the storage unable to be resized ever after.
    """

    name = "torch"

    def handles(self, cls: type) -> bool:
        return issubclass(cls, (torch.Tensor, torch.nn.Module, torch.Generator))

    def dtype(self, x: Any) -> str:
        return _dtype_name(x.dtype)

    def device(self, x: Any) -> str:
        if x.is_cpu:
            return "cpu"
        return f"gpu:{x.device.index}" if x.is_cuda else str(x.device)

    def host_view(self, x: Any) -> np.ndarray[Any, Any] | None:
        buffer = buffer_of(x) if x.is_cpu else None
        return None if buffer is None else as_numpy(buffer)

    def bits(self, x: Any) -> Any:
        # A 1-element slice counts as contiguous whatever its stride, which `view` then refuses.
        x = x if x.stride(0) == 1 else x.clone(memory_format=torch.contiguous_format)
        return x.view(_LANES[x.element_size() // (2 if x.is_complex() else 1)])

    def _children(self, x: Any) -> Children | None:
        if isinstance(x, torch.Tensor):
            return enumerate(x.detach().unbind()) if x.is_nested else None
        if isinstance(x, torch.Generator):
            return ()
        if _is_frozen(x):
            return None
        frozen = [(path, layer) for path, layer in x.named_modules() if _is_frozen(layer)]
        return [*x.named_parameters(), *x.named_buffers(), *_packed_weights(x), *frozen]

    def _open(self, x: Any) -> Source:
        if isinstance(x, torch.nn.Module):
            msg = "a frozen module has its weights folded into its code; check it before freezing"
            raise UnsupportedError(msg)
        x = _unwrapped(x)
        if type(x) is not torch.Tensor and (wrapped := self._open_subclass(x)) is not None:
            return wrapped
        if x.is_meta:
            msg = "it is a meta tensor, which has a shape but no values"
            raise UnreadableError(msg)
        if x._is_zerotensor():  # autograd's stand-in for zeros has no memory
            x = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
        if x.is_quantized:
            whole = x.qscheme() != torch.per_tensor_affine  # the others cannot be sliced
            return self._open_converted(x, "float32", torch.dequantize, whole=whole)
        if x.is_mkldnn:
            return self._open_converted(x, self.dtype(x), torch.Tensor.to_dense, whole=True)
        if self.dtype(x) == _PACKED_FLOAT4:
            return self._open_float4(x)
        dtype = dtype_named(self.dtype(x))
        if dtype.bits < 8:
            msg = f"{x.dtype} is a placeholder, with no defined layout"
            raise UnsupportedError(msg)
        description = Description(self.name, self.device(x), dtype.name, tuple(x.shape))
        if x.layout != torch.strided:
            return Source(description, functools.partial(read_sparse, self._open, x, dtype))
        _require_memory(x)
        if x.is_neg() or x.is_conj():
            return self._open_converted(x, dtype.name, lambda t: t.resolve_conj().resolve_neg())
        return Source(description, functools.partial(self._read, x, dtype))

    def _glance(self, x: Any) -> bool | None:
        # Between operations PyTorch's threads are still spinning, and would slow the kernel's.
        plain = type(x) in _PLAIN and x.is_cpu and x.layout is torch.strided and not x.is_nested
        if plain and x.dtype in _SUMMED and x.numel() >= _MIN_SUMMED and storage_of(x) is not None:
            try:
                _require_memory(x)
            except UnreadableError:
                return None
            if math.isfinite(x.detach().sum()):  # else it may only be the sum that overflows
                return True
        read = self._shortcut(x, NAN | INF)
        return read and not read[1].has(NAN | INF)

    def _shortcut(self, x: Any, wanted: int) -> tuple[Description, Partial] | None:
        if type(x) not in _PLAIN or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
            return None
        dtype = DTYPES.get(_dtype_name(x.dtype))
        if dtype is None or not x.is_contiguous() or x.is_neg() or x.is_conj():
            return None
        storage, size, shape = storage_of(x), dtype.itemsize, tuple(x.shape)
        if storage is None or (x.storage_offset() + x.numel()) * size > storage.nbytes():
            return None
        partial = cpu.reduce(
            as_numpy(Buffer(x.data_ptr(), shape, c_strides(shape, size), dtype, storage)),
            dtype,
            wanted,
        )
        return partial and (Description(self.name, "cpu", dtype.name, shape), partial)

    def _gpu_memory(self, x: Any, dtype: DType) -> cuda.GpuMemory | None:
        buffer = buffer_of(x) if x.is_cuda else None
        if buffer is None:
            return None
        # As for any operation of PyTorch's, the tensor is taken to be ready on the current stream.
        stream = torch.cuda.current_stream(x.device).cuda_stream
        rocm = torch.version.hip is not None
        return cuda.GpuMemory(buffer._replace(dtype=dtype), x.device.index, stream, rocm)

    def _read_on_device(self, x: Any, dtype: DType, wanted: int) -> Iterable[Part]:
        try:
            return list(super()._read_on_device(x.detach(), dtype, wanted))
        except (RuntimeError, TypeError) as error:
            if buffer_of(x) is not None:
                raise
            cause = str(error).partition("\n")[0].removesuffix(":")
            msg = f"PyTorch cannot give the values of this {type_name(type(x))}: {cause}"
            raise UnreadableError(msg) from error

    def _blocks(self, x: Any) -> Blocks:
        x = _unwrapped(x).detach()
        x = x.to_local() if hasattr(x, "device_mesh") else x
        x = x.dequantize() if x.is_quantized else x.to_dense() if x.is_mkldnn else x
        if x.layout != torch.strided:
            raise UnsupportedError(NOT_DENSE)
        if self.dtype(x) == _PACKED_FLOAT4:
            msg = "it has two values in each byte; pass its view as torch.uint8"
            raise UnsupportedError(msg)

        def fetch(index: Index) -> np.ndarray[Any, Any]:
            buffer = buffer_of(x[index].resolve_conj().resolve_neg().cpu())
            if buffer is None:
                msg = f"this {type_name(type(x))} has no memory of its own to write"
                raise UnreadableError(msg)
            return as_numpy(buffer)

        return tuple(x.shape), fetch

    def _held_values(self, x: Any) -> Any:
        if x.layout == torch.strided or x.is_mkldnn:
            return x
        return (x.detach().coalesce() if x.is_sparse else x.detach()).values()

    def _rank(self) -> int | None:
        job = torch.distributed
        several = job.is_available() and job.is_initialized() and job.get_world_size() > 1
        return int(job.get_rank()) if several else None

    def _tap(
        self, x: Any, name: str | None, site: "Site", options: "Options", *, replaceable: bool
    ) -> Any:
        from .probe import tap

        return tap(x, name, site, options, replaceable=replaceable)

    def _hooks(self) -> "Hooks":
        from .hooks import HOOKS

        return HOOKS

    def _holds_state(self, cls: type) -> bool:
        optim = torch.optim
        return issubclass(cls, (torch.nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler))

    def _open_subclass(self, x: Any) -> Source | None:
        if torch.nn.parameter.is_lazy(x):
            msg = "it belongs to a lazy module that has not run yet, and has no values"
            raise UnreadableError(msg)
        if _is_fake(x):
            msg = f"it is a {type(x).__name__}, which has a shape but no values"
            raise UnreadableError(msg)
        distributed = sys.modules.get("torch.distributed.tensor")
        if distributed and isinstance(x, distributed.DTensor):
            whole = x.device_mesh.size() == 1 or all(p.is_replicate() for p in x.placements)
            local = self._open(x.detach().to_local())
            return local if whole else local._replace(unread="shards on other processes")
        return None

    def _open_converted(
        self, x: Any, dtype: str, convert: Callable[[Any], Any], *, whole: bool = False
    ) -> Source:
        """Open a tensor whose memory does not hold its values as they are."""
        shape = tuple(x.shape)

        def read(wanted: int) -> Iterable[Part]:
            def read_block(index: Index) -> Iterable[Part]:
                block = x.detach() if whole else x.detach()[index]
                return self._open(convert(block)).read(wanted)

            return by_blocks(shape, sys.maxsize if whole else CONVERSION_BLOCK, read_block, wanted)

        return Source(Description(self.name, self.device(x), dtype, shape), read)

    def _open_float4(self, x: Any) -> Source:
        """Open a tensor that has two values in each byte, as one with a last axis twice as long."""
        dtype = DTYPES["float4_e2m1fn"]
        packed = torch.atleast_1d(x.detach().view(torch.uint8))
        _require_memory(packed)

        def read(wanted: int) -> Iterable[Part]:
            def read_block(index: Index) -> Iterable[Part]:
                block = packed[index]
                return self._read(torch.stack([block & 15, block >> 4]), dtype, wanted)

            # The type has no NaN or Inf, so there is no index to keep track of.
            return by_blocks(packed.shape, CONVERSION_BLOCK, read_block, wanted)

        shape = (*packed.shape[:-1], 2 * packed.shape[-1])
        return Source(Description(self.name, self.device(x), dtype.name, shape), read)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _packed_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the weights of quantized layers, which are neither parameters nor buffers."""
    for path, layer in model.named_modules():
        if ".quantized." in type(layer).__module__:
            for name in ("weight", "bias", "get_weight", "get_bias"):
                if inspect.ismethod(unpack := getattr(layer, name, None)):
                    yield join(path, name.removeprefix("get_")), unpack()


def _is_frozen(layer: Any) -> bool:
    """Whether `torch.jit.freeze` made it, which takes `training` out of the compiled module."""
    scripted = isinstance(layer, torch.jit.RecursiveScriptModule)
    return scripted and ("training" in vars(layer) or not hasattr(layer, "training"))


def _unwrapped(x: Any) -> Any:
    """Return the tensor behind the wrappers of `torch.func`: under `vmap`, the whole batch."""
    if torch.func.debug_unwrap(x) is not x:
        x.new_empty(0)  # `functionalize` applies a write through a view only at the next operation
    return torch.func.debug_unwrap(x)


def _is_fake(x: Any) -> bool:
    try:
        return not x.is_meta and bool(x.untyped_storage().device.type == "meta")
    except RuntimeError:
        return False


def storage_of(x: Any) -> Any:
    """Return the storage that holds the values of `x`, or None if it only stands for them."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        storage = x.untyped_storage()
        return storage if storage.data_ptr() or not storage.nbytes() else None
    except RuntimeError:  # inside torch.func transforms, or on a lazy device
        return None


def _require_memory(x: Any) -> None:
    storage = storage_of(x)
    if storage is None or not x.numel():
        return
    if x.is_contiguous():
        span = x.numel()
    else:
        span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    if (x.storage_offset() + span) * x.element_size() > storage.nbytes():
        msg = "its storage has been freed or shrunk, as FSDP does between uses of a parameter"
        raise UnreadableError(msg)


def buffer_of(x: Any) -> Buffer | None:
    """Return the memory of a strided tensor, if it has any."""
    storage = storage_of(x)
    if storage is None:
        return None
    dtype = DTYPES[_dtype_name(x.dtype)]
    size = x.element_size()
    return Buffer(
        x.data_ptr(), tuple(x.shape), tuple([s * size for s in x.stride()]), dtype, storage
    )
