"""GGUF models, as llama.cpp has them.

The gguf library knows the size of each type's blocks, and dequantizes them. Its reader is not used:
it makes NumPy arrays of every token in the vocabulary, which takes seconds and hundreds of
megabytes. The header is walked here instead.

A quantized block is small integers and one or more floating-point scales. Only a scale can be NaN
or Inf, so `scan` measures those, at the speed of the disk. `compare` takes the dequantized values.
"""

import dataclasses
import math
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.blocks import HostArray
from ...core.dtypes import DTYPES
from ...kernels.buffers import c_strides
from .. import stored
from ..opening import OpenedPath, optional_library
from ..ranges import ReadAt, decoded, shifted
from ..stored import Member, Stored, Unread, checked_shape, contiguous, strided
from ..trees import limit_depth

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
# Where a block has its scales: their dtype, their offset (from the end, if negative) and how many
# there are. The second of two is an offset that is added to the values.
_SCALES = {
    **dict.fromkeys("Q1_0 Q4_0 Q5_0 Q8_0 IQ1_S IQ4_NL IQ4_XS".split(), ("float16", 0, 1)),
    **dict.fromkeys("IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split(), ("float16", 0, 1)),
    **dict.fromkeys("Q4_1 Q5_1 Q4_K Q5_K".split(), ("float16", 0, 2)),
    **dict.fromkeys("Q3_K Q6_K TQ1_0 TQ2_0".split(), ("float16", -2, 1)),
    "Q2_K": ("float16", -4, 2),
    "Q8_K": ("float32", 0, 1),
    "MXFP4": ("float8_e8m0fnu", 0, 1),
    "NVFP4": ("float8_e4m3fn", 0, 4),
}
_SCATTERED_SCALE = "IQ1_M"

# The types of the values in the metadata: the size of each number by its code, and the other two.
_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_MAX_NAME_BYTES = 65535  # the format's own limit


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the tensors of a model, with their axes in NumPy's order."""
    gguf = optional_library("gguf", "a GGUF model", "gguf")
    header = _Header(opened)
    tensor_count, key_count = header.numbers("QQ")
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT
    for _ in range(key_count):
        key, (kind,) = header.text(), header.numbers("I")
        if key == "general.alignment" and kind == _UINT32:
            alignment = max(1, *header.numbers("I"))
        else:
            header.skip_values(kind, 1)
    listed = [header.tensor() for _ in range(tensor_count)]
    data_start = end = _rounded_up(opened.file.tell(), alignment)

    kinds = {int(kind): kind for kind in gguf.GGML_QUANT_SIZES}
    for name, shape, code, offset in listed:
        if code not in kinds:
            cause = f"its type {code} is not known to this release of the gguf package"
            yield Unread(name, cause, is_failure=True)
            end = max(end, opened.size)  # its size is not known either
            continue
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kinds[code]]
        if (shape[-1] if shape else 1) % block_values:
            msg = f"it is damaged: the rows of its tensor {name!r} are no whole number of blocks"
            raise ValueError(msg)
        stop = data_start + offset + math.prod(shape) // block_values * block_bytes
        if stop > opened.size:
            msg = f"it is truncated: its tensor {name!r} ends at byte {stop:,} of {opened.size:,}"
            raise ValueError(msg)
        end = max(end, _rounded_up(stop, alignment))
        read_at = shifted(opened.read_at, data_start + offset)
        yield _tensor(gguf, name, kinds[code], shape, read_at, big_endian=header.order == ">")
    if opened.size > end:
        yield Unread(
            "", f"it has {opened.size - end:,} bytes past its last tensor", is_failure=True
        )


def _rounded_up(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _tensor(
    gguf: Any, name: str, kind: Any, shape: tuple[int, ...], read_at: ReadAt, *, big_endian: bool
) -> Member:
    if kind.name in _PLAIN:
        dtype = DTYPES[_PLAIN[kind.name]]
        strides = c_strides(shape, dtype.itemsize)
        return strided(name, dtype, shape, strides, read_at, 0, big_endian=big_endian)
    if big_endian or kind.name not in (*_SCALES, _SCATTERED_SCALE):
        # Writers differ on whether they swap the bytes inside a block.
        what = f"big-endian {kind.name}" if big_endian else kind.name
        return Unread(name, f"its {what} blocks are not read", is_failure=True)

    def dequantize(blocks: HostArray) -> HostArray:
        try:
            with np.errstate(all="ignore"):
                return np.ascontiguousarray(gguf.dequantize(blocks.reshape(-1), kind), "<f4")
        except NotImplementedError:
            msg = f"the gguf package cannot dequantize {kind.name}"
            raise ValueError(msg) from None

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    values = decoded(read_at, block_bytes, 4 * block_values, dequantize)
    grid = (*shape[:-1], shape[-1] // block_values)
    scales = _scales(f"{name}.scales", kind.name, grid, block_bytes, read_at)
    return dataclasses.replace(contiguous(name, DTYPES["float32"], shape, values, 0), scales=scales)


def _scales(
    name: str, kind: str, grid: tuple[int, ...], block_bytes: int, read_at: ReadAt
) -> Stored:
    """Describe the scales of a grid of blocks. If a block has several, they are one more axis."""
    if kind == _SCATTERED_SCALE:
        count, gathered = 1, decoded(read_at, block_bytes, 2, _gather_scale)
        scales = contiguous(name, DTYPES["float16"], grid, gathered, 0)
    else:
        dtype_name, offset, count = _SCALES[kind]
        dtype, strides = DTYPES[dtype_name], c_strides(grid, block_bytes)
        if count > 1:
            grid, strides = (*grid, count), (*strides, dtype.itemsize)
        scales = strided(name, dtype, grid, strides, read_at, offset % block_bytes)
    # The rest of each block is read too, so it counts towards the size of a fetch.
    return dataclasses.replace(scales, block_size=count * max(1, stored.BLOCK_BYTES // block_bytes))


def _gather_scale(blocks: HostArray) -> HostArray:
    """Put together the float16 that IQ1_M keeps in the top 4 bits of each of its last 4 words."""
    nibbles = (blocks[:, -7::2] >> 4).astype(np.uint16)
    return (nibbles << np.arange(0, 16, 4)).sum(axis=1).astype("<u2")  # type: ignore[no-any-return]


class _Header:
    """Reads the fields of a header in turn, and refuses one that passes the end of the file."""

    def __init__(self, opened: OpenedPath) -> None:
        self._file, self._size, self.order = opened.file, opened.size, "<"
        _, version = self.numbers("II")
        if not version & 0xFFFF:  # the only sign of a big-endian file
            self.order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
        if version not in (2, 3):
            msg = f"it is GGUF version {version}, and only 2 and 3 are read"
            raise ValueError(msg)

    def numbers(self, codes: str) -> tuple[int, ...]:
        """Read integers, given by the codes of `struct`."""
        size = struct.calcsize(self.order + codes)
        self._require(size)
        return struct.unpack(self.order + codes, self._file.read(size))

    def text(self) -> str:
        """Read the name of a key or of a tensor."""
        (size,) = self.numbers("Q")
        self._require(size)
        if size > _MAX_NAME_BYTES:
            msg = f"it is damaged: a name in its header has {size:,} bytes"
            raise ValueError(msg)
        return self._file.read(size).decode(errors="backslashreplace")

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Read a tensor's name, shape, type, and offset in the data."""
        name, (axes,) = self.text(), self.numbers("I")
        shape = checked_shape(self.numbers(f"{min(axes, 65)}Q")[::-1])
        code, offset = self.numbers("IQ")
        return name, shape, code, offset

    def skip_values(self, kind: int, count: int, depth: int = 0) -> None:
        """Move past values of the metadata."""
        limit_depth(depth)
        self._require(count * _NUMBER_BYTES.get(kind, 8))
        if kind in _NUMBER_BYTES:
            self._file.seek(count * _NUMBER_BYTES[kind], os.SEEK_CUR)
        elif kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY:
            for _ in range(count):
                inner_kind, inner_count = self.numbers("IQ")
                self.skip_values(inner_kind, inner_count, depth + 1)
        else:
            msg = f"it is damaged: its metadata has a value of the unknown type {kind}"
            raise ValueError(msg)

    def _skip_strings(self, count: int) -> None:
        """Move past strings. There is one for each token, so many are walked for each read."""
        length_at = struct.Struct(f"{self.order}Q").unpack_from
        while count:
            self._require(8)
            data, offset = self._file.read(1 << 16), 0
            last = len(data) - 8
            while count and offset <= last:
                offset += 8 + length_at(data, offset)[0]
                count -= 1
            self._require(offset - len(data))
            self._file.seek(offset - len(data), os.SEEK_CUR)

    def _require(self, size: int) -> None:
        if self._file.tell() + size > self._size:
            raise self._truncated()

    def _truncated(self) -> ValueError:
        return ValueError(f"it is truncated: its {self._size:,} bytes end inside the header")
