"""Raw elements with no header, and what must not be taken for them.

Any bytes can be read as numbers. A scan of a download's error page or of a zipped file would give
a verdict that means nothing, so files that can be recognized as something else are refused.
"""

import math
import re
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from ...adapters.host_blocks import HostBlocks, little_endian, read_array
from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, DType, name_of
from .. import unread
from ..opening import OpenedPath
from ..stored import Member, contiguous
from . import RAW, dumpable

PLACEHOLDER_BYTES = 64  # how much of a file `refuse_placeholders` looks at
_SERVER_ERROR = re.compile(rb'<\?xml |\{\s*"\w+"\s*:|Entry not found')


def members(opened: OpenedPath) -> list[Member]:
    """Describe a file as one flat array of the dtype that the user gave."""
    # These are not raw values, though --dtype would make them so.
    if cause := unread.by_signature(opened.start):
        raise ValueError(cause)
    if _SERVER_ERROR.match(opened.start):
        msg = "it is text, such as the error that a server sends"
        raise ValueError(msg)
    if opened.dtype is None:
        msg = "it has no header of a known format; if it is raw values, name them with --dtype"
        raise ValueError(unread.by_suffix(opened.path.name) or msg)
    shape = _flat_shape(opened.size, opened.dtype)
    return [contiguous("", opened.dtype, shape, opened.read_at, 0)]


def holds(dtype: DType) -> bool:
    """Whether the format can store `dtype`. It can store any, since it names none."""
    return True


def write(file: BinaryIO, tensors: Mapping[str, HostBlocks], *, is_tree: bool) -> None:
    """Write one array."""
    tensors[""].write(file)


def read(
    file: BinaryIO, size: int, dtype: DType | None, shape: tuple[int, ...] | None
) -> HostArray:
    """Read a file of `size` bytes. Without `shape` the array is flat."""
    if dtype is None:
        others = " or ".join(sorted(s for s, row in dumpable().items() if row is not RAW))
        msg = f"a file not named {others} is raw, with no header: pass its dtype"
        raise ValueError(msg)
    if shape is None:
        shape = _flat_shape(size, dtype)
    needed = math.prod(shape) * dtype.itemsize
    if needed != size:
        msg = f"{dtype.name}{list(shape)} takes {needed:,} bytes, and it has {size:,}"
        raise ValueError(msg)
    return read_array(file, little_endian(dtype), shape)


def refuse_placeholders(start: bytes) -> None:
    """Raise if a file that starts so is what a clone or a download leaves in place of the data."""
    start = start[:PLACEHOLDER_BYTES]
    if start.startswith(unread.LFS_POINTER):
        raise ValueError(unread.LFS_CAUSE)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        msg = "it is a web page, not the data; download it again"
        raise ValueError(msg)


def _flat_shape(size: int, dtype: DType) -> tuple[int]:
    if size % dtype.itemsize:
        msg = f"its {size:,} bytes are no whole number of {dtype.itemsize}-byte {dtype.name} values"
        raise ValueError(msg)
    return (size // dtype.itemsize,)


def dtype_given(given: object) -> DType:
    """Look up the dtype that a user says a file holds."""
    name = name_of(np.dtype(given) if given is float or given is int else given)
    if isinstance(given, np.dtype) and not given.isnative:
        msg = f"dtype {given} has a byte order of its own, but raw files are little-endian"
        raise ValueError(msg)
    if name not in DTYPES:
        msg = f"dtype must be one of {', '.join(DTYPES)}, not {given!r}"
        raise ValueError(msg)
    return DTYPES[name]
