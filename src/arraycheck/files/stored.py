"""What a file holds, described so that `scan` and `compare` can read it in bounded memory.

A format's module turns a file into a list of members, of three kinds. A `Stored` tensor has not
been read yet, and is fetched a block at a time. A `Loaded` one is in memory already, as a plain
number is. An `Unread` one is reported with its cause, so that nothing is skipped silently.

To make `Stored` tensors, a format calls `contiguous`, `packed` or `strided` for elements at an
offset, `fields_of` for an array with a NumPy dtype and order, or `sliced` for one that a library
reads in slices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..adapters import registry
from ..adapters.host_blocks import Fetch, HostBlocks, little_endian
from ..adapters.numpy import dtype_of
from ..core.blocks import BlockIndex, HostArray, blocks, origin_of, shape_of
from ..core.dtypes import DType
from ..core.errors import UnsupportedError
from ..core.trees import join
from ..kernels.buffers import c_strides
from .ranges import ReadAt, shifted, unpacked

BLOCK_BYTES = 2 << 20  # so that a block is still in the cache when the kernel reads it
CHUNKED_BLOCK_BYTES = 16 << 20  # for libraries that take a while over each call
_MAX_SPAN_BYTES = 8 << 20  # the most that is read at once for a block that is scattered
_USER_DEFINED = 2  # what `numpy.dtype.isbuiltin` says of the types of ml_dtypes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored(HostBlocks):
    """A named tensor, with what is needed to fetch its blocks in the quickest order."""

    name: str
    block_size: int  # how many elements to fetch at a time
    order: tuple[int, ...] | None = None  # its axes, slowest first, if it lies in one piece
    chunk: tuple[int, ...] | None = None  # the shape of the pieces that it is stored in
    thread_safe: bool = False  # whether several threads may fetch at once
    backend: str | None = None  # these two as in `Stats`
    device: str | None = "cpu"
    # Raises ValueError if its checksum is wrong. It has least to read after the tensor was fetched.
    verify: Callable[[], None] | None = None
    # For a quantized tensor: the scales of its blocks, the only part that can be NaN or Inf.
    scales: "Stored | None" = None

    def tiles(self, block_size: int | None = None) -> Iterator[BlockIndex]:
        """Yield indices that cover it, in the order and the pieces that are quickest to fetch.

        A tile is made of whole chunks, so that no chunk is decompressed twice. The grid of chunks
        is cut in storage order, so that a tile of a contiguous tensor is one range of the file.
        """
        if 0 in self.shape:
            return
        order = self.order or range(len(self.shape))
        chunk = self.chunk or (1,) * len(self.shape)
        grid = [-(-self.shape[axis] // chunk[axis]) for axis in order]
        chunks_per_tile = max(1, (block_size or self.block_size) // math.prod(chunk))
        for cells in blocks(grid, chunks_per_tile):
            yield tuple(
                slice(cell.start * chunk[axis], min(cell.stop * chunk[axis], self.shape[axis]))
                for axis, cell in sorted(zip(order, cells, strict=True))
            )


class Loaded(NamedTuple):
    """A leaf of a tree that has been loaded. It need not be an array."""

    name: str
    leaf: object
    is_literal: bool = False  # whether it is a number from a program's code, though an array


class Unread(NamedTuple):
    """Something in a file that is not read. It is a failure if it may well hold numbers."""

    name: str
    cause: str
    is_failure: bool = False


Member = Stored | Loaded | Unread


def stored_leaf(name: str, leaf: object) -> Stored:
    """Wrap an array of any library as a `Stored`, so that it is read as a file's tensor is."""
    description = registry.open_array(leaf).description
    values = registry.host_blocks_of(leaf)
    return Stored(
        values.dtype,
        values.shape,
        values.fetch,
        name=name,
        block_size=CHUNKED_BLOCK_BYTES // values.dtype.itemsize,
        backend=description.backend,
        device=description.device,
    )


def stored_values(name: str, leaf: object) -> Stored:
    """Wrap an array as `stored_leaf` does, without its masked elements and implicit zeros."""
    registry.open_array(leaf)  # raises for what is no array
    adapter = registry.adapter_for(leaf)
    assert adapter is not None
    return stored_leaf(name, adapter._stored_values(leaf))


def contiguous(
    name: str, dtype: DType, shape: tuple[int, ...], read_at: ReadAt, start: int
) -> Stored:
    """Describe little-endian elements in C order, the first at the offset `start`."""
    return strided(name, dtype, shape, c_strides(shape, dtype.itemsize), read_at, start)


def packed(name: str, dtype: DType, shape: tuple[int, ...], read_at: ReadAt, start: int) -> Stored:
    """Describe elements as `contiguous` does, except that those under 8 bits share their bytes."""
    if dtype.bits < 8:
        read_at, start = unpacked(shifted(read_at, start), dtype.bits, math.prod(shape)), 0
    return contiguous(name, dtype, shape, read_at, start)


def strided(
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    read_at: ReadAt,
    start: int,
    *,
    big_endian: bool = False,
) -> Stored:
    """Describe elements that lie `strides` bytes apart along each axis. No stride is negative."""
    # An integer dtype of the same size and byte order avoids importing ml_dtypes.
    element = np.dtype(f"<u{dtype.itemsize}") if dtype.itemsize <= 8 else little_endian(dtype)
    fetch = _fetcher(read_at, start, element.newbyteorder() if big_endian else element, strides)
    # The stride of an axis of one element means nothing, so such an axis keeps its place.
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    slowest_first = iter(sorted(long_axes, key=lambda axis: -strides[axis]))
    order = tuple(next(slowest_first) if n > 1 else axis for axis, n in enumerate(shape))
    block_size = BLOCK_BYTES // dtype.itemsize
    return Stored(
        dtype, shape, fetch, name=name, block_size=block_size, order=order, thread_safe=True
    )


def checked_shape(extents: Any) -> tuple[int, ...]:
    """Return what a file gives as a shape or as strides, or refuse it."""
    match extents:
        case [*sizes] if len(sizes) <= 64 and all(type(n) is int and 0 <= n < 2**63 for n in sizes):
            return tuple(sizes)
    msg = "it is damaged: a tensor in it has no proper shape"
    raise ValueError(msg)


def fields_of(
    name: str,
    stored: np.dtype[Any],
    shape: tuple[int, ...],
    read_at: ReadAt,
    start: int,
    *,
    fortran_order: bool,
    untyped: DType | None,
) -> Iterator[Member]:
    """Describe an array of any NumPy dtype: one tensor, or one for each field of a structure.

    `untyped` is the dtype that the user gave, for elements that the file calls only ``V2`` or such.
    """
    strides = c_strides(shape[::-1] if fortran_order else shape, stored.itemsize)
    strides = strides[::-1] if fortran_order else strides
    for field, path, dtype in _named_fields(name, stored, untyped):
        if isinstance(dtype, Unread):
            yield dtype
            continue
        all_strides = strides + field.strides
        fetch = _fetcher(read_at, start + field.offset, field.dtype, all_strides)
        # The other fields lie in between, and are read too, so they count towards the size.
        block_size = max(1, BLOCK_BYTES * math.prod(field.shape) // max(stored.itemsize, 1))
        order = tuple(sorted(range(len(all_strides)), key=lambda axis: -all_strides[axis]))
        yield Stored(
            dtype,
            shape + field.shape,
            fetch,
            name=path,
            block_size=block_size,
            order=order,
            thread_safe=True,
        )


def sliced(
    name: str,
    stored: np.dtype[Any],
    shape: tuple[int, ...],
    fetch: Fetch,
    *,
    chunk: tuple[int, ...] | None,
    untyped: DType | None,
) -> Iterator[Member]:
    """Describe an array that a library gives in slices, as `fields_of` does one in a file."""

    def fetch_field(path: tuple[str, ...], index: BlockIndex) -> HostArray:
        block = np.asarray(fetch(index[: len(shape)]))
        for key in path:
            block = block[key]
        return block[(slice(None),) * len(shape) + index[len(shape) :]] if index else block

    for field, path, dtype in _named_fields(name, stored, untyped):
        if isinstance(dtype, Unread):
            yield dtype
            continue
        block_size = max(1, CHUNKED_BLOCK_BYTES * math.prod(field.shape) // max(stored.itemsize, 1))
        fetch_it = functools.partial(fetch_field, field.path)
        field_chunk = (chunk or (1,) * len(shape)) + field.shape
        yield Stored(
            dtype,
            shape + field.shape,
            fetch_it,
            name=path,
            block_size=block_size,
            chunk=field_chunk,
        )


def _element_type(name: str, stored: np.dtype[Any], untyped: DType | None) -> DType | Unread:
    """Name what a file's elements are, or say why they are not read."""
    if stored.kind == "V" and stored.isbuiltin != _USER_DEFINED:
        if untyped is not None and untyped.itemsize == stored.itemsize:
            return untyped
        guess = {1: "float8_e4m3fn", 2: "bfloat16"}.get(stored.itemsize)
        remedy = f"name their type, as in --dtype {guess}" if guess else "name it with --dtype"
        cause = f"its {stored.itemsize}-byte elements are untyped (V{stored.itemsize}); {remedy}"
        return Unread(name, cause, is_failure=True)
    try:
        return dtype_of(stored)
    except UnsupportedError:
        return Unread(name, f"it holds no numbers (dtype {stored})")


class _Field(NamedTuple):
    """A field of a structured dtype. It has a shape and strides if it is itself an array."""

    path: tuple[str, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


def _named_fields(
    name: str, stored: np.dtype[Any], untyped: DType | None
) -> Iterator[tuple[_Field, str, DType | Unread]]:
    for field in _fields(stored):
        path = join(name, ".".join(field.path))
        yield field, path, _element_type(path, field.dtype, untyped)


def _fields(stored: np.dtype[Any]) -> Iterator[_Field]:
    """Yield the innermost fields of a dtype in order. A plain dtype is its own only field."""
    pending = [_Field((), stored)]
    while pending:
        path, dtype, offset, shape, strides = field = pending.pop()
        if dtype.subdtype is not None:
            base, extents = dtype.subdtype
            inner = c_strides(extents, base.itemsize)
            pending.append(_Field(path, base, offset, shape + extents, strides + inner))
        elif dtype.names and dtype.fields:
            for key in reversed(dtype.names):
                member, at = dtype.fields[key][:2]
                pending.append(_Field((*path, key), member, offset + at, shape, strides))
        else:
            yield field


def _fetcher(read_at: ReadAt, start: int, dtype: np.dtype[Any], strides: tuple[int, ...]) -> Fetch:
    """Fetch a block with one read, from its first element to its last, and a strided view."""

    def fetch(index: BlockIndex) -> HostArray:
        shape = shape_of(index)
        first = sum(at * stride for at, stride in zip(origin_of(index), strides, strict=True))
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        span = sum(reaches) + dtype.itemsize
        if span > _MAX_SPAN_BYTES and span > 2 * math.prod(shape) * dtype.itemsize:
            return fetch_halves(index, reaches.index(max(reaches)))
        return np.ndarray(shape, dtype, read_at(start + first, span), 0, strides)

    def fetch_halves(index: BlockIndex, axis: int) -> HostArray:
        """Fetch a block that is mostly gaps, as a column is, without holding all the gaps."""
        low, high = index[axis].start, index[axis].stop
        halves = slice(low, (low + high) // 2), slice((low + high) // 2, high)
        parts = [fetch((*index[:axis], half, *index[axis + 1 :])).copy() for half in halves]
        return np.concatenate(parts, axis, dtype=dtype)

    return fetch
