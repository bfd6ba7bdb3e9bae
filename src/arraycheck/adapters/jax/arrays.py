"""Concrete JAX arrays, shard by shard, and pytrees."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.blocks import BlockIndex, origin_of, shape_of
from ...core.deferred import Part, complete, then
from ...core.dtypes import DTYPES, DType
from ...core.errors import UnreadableError
from ...core.partial import INF, NAN, Partial
from ...core.stats import Description, Stats
from ...core.trees import Children
from ...kernels import cpu, cuda, settings
from ...kernels.buffers import Layout, as_numpy
from .. import dlpack
from ..base import Adapter, OpenedArray
from ..host_blocks import HostBlocks
from ..numpy import dtype_of
from .reduction import real_bits

if TYPE_CHECKING:
    from ...core.array_api import LibraryExtras

_FUNCTIONS = (jnp.ufunc, jax.custom_jvp, jax.custom_vjp, type(jax.jit(abs)))
# This module also serves versions of JAX that are too old for the rest.
_REF = getattr(jax, "Ref", ())


class ArraysAdapter(Adapter):
    """Each shard is read on its own device, once however often it is replicated."""

    name = "jax"

    def handles(self, cls: type) -> bool:
        return issubclass(cls, (jax.Array, jax.core.Tracer, *_FUNCTIONS))

    def dtype(self, x: jax.Array) -> str:
        return dtype_of(x.dtype).name

    def device(self, x: jax.Array) -> str:
        devices = sorted(x.sharding.addressable_devices, key=lambda device: device.id)
        return ",".join(dict.fromkeys(map(device_name, devices)))

    def host_view(self, x: jax.Array) -> np.ndarray[Any, Any] | None:
        if not is_on_cpu(x):
            return _offloaded(x) if is_in_host_memory(x) else None
        # NumPy waits for the values. Types narrower than a byte are packed: it would copy those.
        if dtype_of(x.dtype).bits < 8:
            return host_copy(x) if is_in_host_memory(x) else None
        return np.asarray(x)

    def bits(self, x: jax.Array) -> jax.Array:
        dtype = dtype_of(x.dtype)
        if dtype.parts == 2:
            x = jnp.stack([x.real, x.imag], axis=1).reshape(-1)
        return real_bits(x, dtype)

    def _children(self, x: Any) -> Children | None:
        return () if isinstance(x, _FUNCTIONS) or holds_no_numbers(x) else None

    def _registered_children(self, x: Any) -> Children | None:
        if (level := one_level(x)) is None:
            return None
        sparse = sys.modules.get("jax.experimental.sparse")
        if sparse and isinstance(x, sparse.JAXSparse):
            return [("data", x.data)]  # its first child; the others are indices
        return [(_key_name(path[0]), child) for path, child in level[0]]

    def _is_finite_on_host(self, x: Any) -> bool | None:
        partial = _on_cpu_kernel(x, NAN | INF)
        return None if partial is None else not partial.has(NAN | INF)

    def _host_piece(self, x: Any) -> tuple[Layout, Callable[[], int]] | None:
        if not _is_concrete(x.__class__) or not settings.kernels_allowed() or x.is_deleted():
            return None
        layout = _flat_layout(x.sharding, x.dtype, x.shape)
        if layout is None:
            return None
        return layout, lambda: x.block_until_ready().unsafe_buffer_pointer()

    def _shortcut(self, x: Any, wanted: int) -> tuple[Description, Partial] | None:
        partial = _on_cpu_kernel(x, wanted)
        if partial is None:
            return None
        return Description("jax", "cpu", dtype_of(x.dtype).name, x.shape), partial

    def _rank(self) -> int | None:
        several = getattr(jax.distributed, "is_initialized", bool)() and jax.process_count() > 1
        return int(jax.process_index()) if several else None

    def _blocks(self, x: jax.Array, dtype: DType) -> HostBlocks:
        shards = _local_pieces(x)

        def fetch(index: BlockIndex) -> np.ndarray[Any, Any]:
            block = np.empty(shape_of(index), f"V{x.dtype.itemsize}")
            for origin, shard in shards.items():
                # On each axis: the overlap of the block and the shard, and where each starts.
                bounds = [
                    (max(axis.start, start), min(axis.stop, start + extent), axis.start, start)
                    for axis, start, extent in zip(index, origin, shard.shape, strict=True)
                ]
                if all(low < high for low, high, _, _ in bounds):
                    in_block = tuple(slice(low - at, high - at) for low, high, at, _ in bounds)
                    in_shard = tuple(slice(low - at, high - at) for low, high, _, at in bounds)
                    view: Any = self.host_view(shard)
                    with jax.core.eval_context():
                        piece = (
                            host_copy(shard[in_shard]) if view is None else view[(*in_shard, ...)]
                        )
                    block[in_block] = piece.view(block.dtype)
            return block

        return HostBlocks(dtype, tuple(x.shape), fetch)

    def _open(self, x: jax.Array) -> OpenedArray:
        if x.is_deleted():
            msg = "this JAX array has been deleted, or donated to a jitted function"
            raise UnreadableError(msg)
        dtype = dtype_of(x.dtype)
        description = Description(self.name, self.device(x), dtype.name, tuple(x.shape))
        if len(x.sharding.device_set) == 1 and x.is_fully_addressable:
            return OpenedArray(description, functools.partial(self._read, x, dtype))

        shards = _local_pieces(x)
        elsewhere = sum(math.prod(shard.shape) for shard in shards.values()) < x.size

        def read(wanted: int) -> Iterable[Part]:
            for origin, shard in sorted(shards.items()):
                place = functools.partial(Partial.shifted, origin=origin)
                yield from (then(part, place) for part in self._read(shard, dtype, wanted))

        return OpenedArray(description, read, "shards on other processes" if elsewhere else None)

    def _gpu_memory(self, x: jax.Array, dtype: DType) -> cuda.GpuMemory | None:
        kind, device = dlpack.device_of(x) or (None, 0)
        if kind not in (dlpack.CUDA, dlpack.ROCM) or dtype.bits < 8:
            return None
        # Making a stream wait for the values would be enough to read them. But if their computation
        # has failed, only this raises its error.
        x.block_until_ready()
        try:
            buffer, _ = dlpack.export(x)
        except dlpack.EXPORT_ERRORS:  # a dtype that DLPack lacks
            return None
        return cuda.GpuMemory(buffer, device, None, kind == dlpack.ROCM)

    def _read_on_device(self, x: jax.Array, dtype: DType, wanted: int) -> Iterable[Part]:
        with jax.core.eval_context():  # or a `watch` would see the core's operations
            return [complete(super()._read_on_device(x, dtype, wanted), wanted)]

    def _library_extras(self) -> "LibraryExtras":
        return super()._library_extras()._replace(summarize=_compiled_summary())


def device_name(device: "jax.Device") -> str:
    """Name a JAX device as `Stats.device` does."""
    if device.platform == "cpu":
        return "cpu"
    return f"{device.platform}:{device_number(device)}"


def device_number(device: "jax.Device") -> int:
    """Return the number by which its own machine knows a device."""
    return int(device.id if device.local_hardware_id is None else device.local_hardware_id)


def is_on_cpu(x: jax.Array) -> bool:
    """Whether an array belongs to CPU devices."""
    return bool(next(iter(x.sharding.device_set)).platform == "cpu")


def is_on_accelerator(x: Any) -> bool:
    """Whether `x` is a concrete array of numbers, all in the memory of this process's devices."""
    if not _is_concrete(x.__class__) or x.is_deleted() or is_on_cpu(x) or is_in_host_memory(x):
        return False
    numbers = isinstance(x.dtype, np.dtype) and x.dtype.name in DTYPES
    return bool(numbers and x.size and x.is_fully_addressable)


def is_in_host_memory(x: jax.Array) -> bool:
    """Whether an array has been offloaded, to where its device cannot compute with it."""
    return x.sharding.memory_kind in ("pinned_host", "unpinned_host")


def host_copy(x: jax.Array) -> np.ndarray[Any, Any]:
    """Copy an array to the host.

    JAX caches the host copy of an array for as long as the array lives. So this copies a temporary
    array over the same shards.
    """
    shards = [shard.data for shard in x.addressable_shards]
    return np.array(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))


def _offloaded(x: jax.Array) -> np.ndarray[Any, Any]:
    """View an offloaded array in place, if DLPack has a way."""
    x.block_until_ready()
    with contextlib.suppress(*dlpack.EXPORT_ERRORS):
        buffer, kind = dlpack.export(x)
        if kind in dlpack.HOST_DEVICES:
            return as_numpy(buffer)
    return host_copy(x)


def _on_cpu_kernel(x: Any, wanted: int) -> Partial | None:
    """Read a plain array of one CPU device, or return None for any other."""
    plain = _is_concrete(x.__class__) and _is_plain(x.sharding, x.dtype) and is_on_cpu(x)
    if not plain or x.is_deleted():
        return None
    return cpu.reduce(np.asarray(x), dtype_of(x.dtype), wanted)


@functools.lru_cache(256)
def _is_concrete(cls: type) -> bool:
    return issubclass(cls, jax.Array) and not issubclass(cls, (jax.core.Tracer, _REF))


@functools.lru_cache(256)
def _is_plain(sharding: "jax.sharding.Sharding", dtype: Any) -> bool:
    """Whether arrays of this kind are numbers of whole bytes, in one piece in this process."""
    one_device = len(sharding.device_set) == 1
    numbers = isinstance(dtype, np.dtype) and dtype.name in DTYPES
    return one_device and sharding.is_fully_addressable and numbers and DTYPES[dtype.name].bits >= 8


@functools.lru_cache(4096)
def _flat_layout(
    sharding: "jax.sharding.Sharding", dtype: Any, shape: tuple[int, ...]
) -> Layout | None:
    """Return the layout of a CPU device's plain array of floats. Its memory has no gaps."""
    size = math.prod(shape)
    if not (size and _is_plain(sharding, dtype) and DTYPES[dtype.name].is_float):
        return None
    layout = Layout(DTYPES[dtype.name], (size,), (dtype.itemsize,))
    is_host = next(iter(sharding.device_set)).platform == "cpu"
    return layout if is_host and cpu.takes(layout) else None


def _local_pieces(x: jax.Array) -> dict[tuple[int, ...], jax.Array]:
    """Return one copy of each piece that is here, by its origin. Replica 0 may be elsewhere."""
    return {origin_of(shard.index): shard.data for shard in x.addressable_shards}


def one_level(x: Any) -> tuple[list[tuple[Any, Any]], Any] | None:
    """Flatten a registered pytree node as far as its children, or return None if it is none."""
    if x is None or type(x) is list or isinstance(x, Stats) or jax.tree_util.all_leaves([x]):
        return None
    if isinstance(x, (dict, tuple)) and not _has_own_flattening(x):
        return None  # JAX would sort the keys, and not every two keys compare
    # `is_leaf` is asked about `x` first. Saying yes to every later call stops at its children.
    calls = itertools.count()
    pairs, structure = jax.tree_util.tree_flatten_with_path(x, lambda _: next(calls) > 0)
    return pairs, structure


def holds_no_numbers(x: jax.Array) -> bool:
    """Whether `x` is a PRNG key, or the placeholder gradient of an integer."""
    if isinstance(x.dtype, np.dtype):
        return bool(x.dtype == jax.dtypes.float0)
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


@functools.cache
def _compiled_summary() -> Any:
    from ...core.block_stats import summarize

    return jax.jit(summarize, static_argnums=0)


def _has_own_flattening(x: object) -> bool:
    """Whether a dict or tuple subclass may hold more than its items."""
    return type(x).__module__ != "collections" and bool(getattr(x, "__dict__", None))


def _key_name(key: object) -> object:
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return key
