"""Another library's memory, described by its address."""

from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DType


class Buffer(NamedTuple):
    """Elements at ``pointer + sum(index * strides)``, which are there while `owner` lives."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    owner: object


class _Exporter:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, buffer: Buffer) -> None:
        self.owner = buffer.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer.pointer, True),
            "shape": buffer.shape,
            "strides": buffer.strides,
            "typestr": (untyped := f"|V{buffer.dtype.itemsize}"),
            "descr": [("", untyped)],  # optional, but NumPy 2.1 crashes without it
        }


def as_numpy(buffer: Buffer) -> np.ndarray[Any, Any]:
    """View host memory as a read-only array of untyped elements."""
    if 0 in buffer.shape:
        return np.empty(buffer.shape, f"V{buffer.dtype.itemsize}")
    return np.asarray(_Exporter(buffer))


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a C-contiguous array."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))
