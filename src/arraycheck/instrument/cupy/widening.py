"""Running CuPy's operations in a wider type. Only its memory differs from NumPy's."""

from typing import Any

import cupy

from ...tracing.hooks import MemoryLayout
from ..numpy.widening import NumPyWidener
from .hooks import HOOKS


class CuPyWidener(NumPyWidener):
    """CuPy's widener."""

    hooks: Any = HOOKS
    library = cupy

    def flat(self, owner: Any, like: Any) -> Any:
        return cupy.ndarray((owner.nbytes // like.itemsize,), like.dtype, owner.data)

    def zeros(self, size: int, like: Any) -> Any:
        with like.device:
            return cupy.zeros(size, like.dtype)

    def strided(self, flat: Any, layout: MemoryLayout, *, parts: int = 0) -> Any:
        dtype = self.viewed_dtype(flat, parts)
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)
        return cupy.ndarray(layout.shape, dtype, flat.data + layout.start * dtype.itemsize, strides)


WIDENER = CuPyWidener()
