"""NumPy's ``.npy`` format."""

import math
import tokenize
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from ..core.dtypes import DType
from ..kernels.host import HostArray
from .tensors import Tensor, little_endian, read_array

MAGIC = npy.MAGIC_PREFIX


def holds(dtype: DType) -> bool:
    """Whether the format can name `dtype`: only NumPy's own types."""
    return bool(little_endian(dtype).isbuiltin == 1)


def write(file: BinaryIO, tensor: Tensor) -> None:
    """Write one array."""
    descr = little_endian(tensor.dtype).str
    npy.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": tensor.shape}
    )
    tensor.write(file)


def read(file: BinaryIO, size: int, dtype: DType | None) -> HostArray:
    """Read a file of `size` bytes. `dtype` names the elements if the file calls them untyped."""
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, stored = read_header(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        msg = f"its .npy header is damaged: {str(error).partition(chr(10))[0]}"
        raise ValueError(msg) from None
    if stored.hasobject:
        msg = "it holds pickled Python objects, and nothing is ever unpickled"
        raise ValueError(msg)
    if stored.kind == "V" and stored.names is None:
        if dtype is None or dtype.itemsize != stored.itemsize:
            msg = (
                f"it holds untyped {stored.itemsize}-byte elements, as numpy.save writes bfloat16 "
                "and float8; pass the dtype that they have"
            )
            raise ValueError(msg)
        stored = little_endian(dtype)
    needed, there = math.prod(shape) * stored.itemsize, size - file.tell()
    if min(shape, default=0) < 0 or needed != there:
        state = "is truncated" if there < needed else "does not match its header"
        msg = f"it {state}: {stored}{list(shape)} takes {needed:,} bytes, and it has {there:,}"
        raise ValueError(msg)
    if fortran_order:
        return np.transpose(read_array(file, stored, shape[::-1]))
    return read_array(file, stored, shape)
