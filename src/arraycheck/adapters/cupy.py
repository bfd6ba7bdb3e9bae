"""CuPy."""

from collections.abc import Iterable
from typing import Any

import cupy

from ..core.blocks import Index
from ..core.dtypes import DType
from ..core.parts import Part
from .base import Adapter, Blocks
from .numpy import dtype_of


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
        def fetch(index: Index) -> Any:
            with x.device:
                # As integers, so that gathering a strided block cannot touch a NaN or subnormal.
                block = x[index]
                return (block.view(f"u{x.itemsize}") if x.itemsize <= 8 else block).get()

        return tuple(x.shape), fetch

    def _read_on_device(self, x: Any, dtype: DType, wanted: int) -> Iterable[Part]:
        with x.device:
            return list(super()._read_on_device(x, dtype, wanted))


ADAPTER = CuPyAdapter()
