"""NumPy's ``.npy`` format.

NumPy parses and writes the header. The data is read here, after its size has been checked against
the file's, so that a damaged header cannot make us allocate what it claims.
"""

import io
import math
import tokenize
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ...adapters.host_blocks import HostBlocks, little_endian, read_array
from ...core.blocks import HostArray
from ...core.dtypes import DType
from ..opening import OpenedPath
from ..stored import Member, fields_of

MAGIC = npy.MAGIC_PREFIX
MAX_HEADER_BYTES = 1 << 17

# The header is a Python literal, and Python's parser fails in all these ways.
_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, OverflowError, SyntaxError, tokenize.TokenError),
    *(RecursionError, MemoryError),
)


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the array of a file, or each field of a structured one."""
    stored, shape, fortran_order, start = read_header(opened.file, opened.size)
    return fields_of(
        "", stored, shape, opened.read_at, start, fortran_order=fortran_order, untyped=opened.dtype
    )


def holds(dtype: DType) -> bool:
    """Whether the format can name `dtype`: only NumPy's own types."""
    return bool(little_endian(dtype).isbuiltin == 1)


def write(file: BinaryIO, tensors: Mapping[str, HostBlocks], *, is_tree: bool) -> None:
    """Write one array."""
    tensor = tensors[""]
    descr = little_endian(tensor.dtype).str
    npy.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": tensor.shape}
    )
    tensor.write(file)


class Header(NamedTuple):
    """What a file says of its array, whose data is at `start` bytes from its beginning."""

    stored: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    start: int


def read(
    file: BinaryIO, size: int, dtype: DType | None, shape: tuple[int, ...] | None
) -> HostArray:
    """Read a file of `size` bytes. `dtype` names the elements if the file calls them untyped."""
    stored, shape, fortran_order, _ = read_header(file, size)
    if stored.kind == "V" and stored.names is None:
        if dtype is None or dtype.itemsize != stored.itemsize:
            msg = (
                f"it holds untyped {stored.itemsize}-byte elements, as numpy.save writes bfloat16 "
                "and float8; pass the dtype that they have"
            )
            raise ValueError(msg)
        stored = little_endian(dtype)
    if fortran_order:
        return np.transpose(read_array(file, stored, shape[::-1]))
    return read_array(file, stored, shape)


def read_header(file: IO[bytes], size: int) -> Header:
    """Read the header of a file of `size` bytes, and see that the data is all there."""
    try:
        header = _parse_header(file)
    except _PARSE_ERRORS as error:
        msg = f"its .npy header is damaged: {str(error).partition(chr(10))[0][:200]}"
        raise ValueError(msg) from None
    stored, shape = header.stored, header.shape
    if stored.hasobject:
        msg = "it holds pickled Python objects, and nothing is ever unpickled"
        raise ValueError(msg)
    needed, there = math.prod(shape) * stored.itemsize, size - header.start
    if needed != there:
        state = "is truncated" if there < needed else "does not match its header"
        msg = f"it {state}: {stored}{list(shape)} takes {needed:,} bytes, and it has {there:,}"
        raise ValueError(msg)
    return header


def _parse_header(file: IO[bytes]) -> Header:
    major, minor = npy.read_magic(file)
    if major not in (1, 2, 3) or minor:
        msg = f"version {major}.{minor} is not known"
        raise ValueError(msg)
    prefix = file.read(2 if major == 1 else 4)
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:  # NumPy would read it all before it looked at the length
        msg = f"it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        raise ValueError(msg)
    text = file.read(length)
    if len(text) < length or not length:
        msg = "the file is truncated inside it"
        raise ValueError(msg)
    if major == 3:  # the same as 2, but in UTF-8
        text = text.decode().encode("latin-1", "backslashreplace")
    text = text.replace(b"'<f1'", b"'|V1'")  # numpy.save writes float8_e5m2 so, and cannot load it
    whole = io.BytesIO(len(text).to_bytes(4, "little") + text)
    with warnings.catch_warnings(action="ignore"):  # of files from Python 2
        shape, fortran_order, stored = npy.read_array_header_2_0(whole, len(text))
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        msg = f"no array has the shape {shape}"
        raise ValueError(msg)
    return Header(stored, shape, fortran_order, npy.MAGIC_LEN + len(prefix) + length)
