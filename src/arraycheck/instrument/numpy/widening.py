"""Running NumPy's operations in a wider type. CuPy's are run by the same code.

Most functions take their dtype from their operands, so it is enough to cast those. What is left is
a dtype among the arguments, as in ``astype(np.float16)``.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 - it teaches NumPy the names of bfloat16 and float8
import numpy as np

from ...core.dtypes import DTYPES, part_of
from ...tracing import values
from ...tracing.hooks import MemoryLayout, OpCall
from ..operands import flatten
from ..widening import Recipe, Widener, widened
from .hooks import HOOKS

# Of the functions that give a Python value and no array, those that compute it from the elements.
_PREDICATES = frozenset({"allclose", "array_equal", "array_equiv", "count_nonzero"})


class NumPyWidener(Widener):
    """NumPy's widener."""

    hooks = HOOKS
    library: Any = np

    def cast(self, x: Any, dtype: str, *, copy: bool = False) -> Any:
        return x.astype(dtype, copy=copy)

    def run(self, recipe: Recipe, operands: Sequence[Any], target: str | None) -> list[Any]:
        if recipe.op == "item":
            return [self.library.asarray(operands[0])]
        assert recipe.invocation is not None
        function, args, kwargs = recipe.invocation(operands)
        if target is not None:
            args = [_widen_dtype(x, target) for x in args]
            kwargs = {key: _widen_dtype(x, target) for key, x in kwargs.items()}
        result = function(*args, **kwargs)
        if recipe.op in _PREDICATES:
            return [self.library.asarray(result)]
        outputs = [operands[position] for position in recipe.written] or flatten(result)
        kinds = (self.hooks.array_type, np.generic)
        return [
            self.library.asarray(x)
            for x in outputs
            if isinstance(x, kinds) and x.dtype.kind not in "OSUT"
        ]

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with values.quietly():
            yield

    def existing_arrays(self) -> list[Any]:
        return []  # there is no telling, beyond those that the function can reach

    def exported(self, call: OpCall) -> Any:
        if call.op != "item" and call.op not in _PREDICATES:
            return None
        with self.replaying():
            recipe = Recipe(call.op, call.invocation, (), ())
            return self.run(recipe, call.operands, None)[0].copy()

    def extent(self, owner: Any) -> tuple[int, int] | None:
        # An array with its axes in any order has no gaps if the strides, sorted, are C's.
        expected = owner.itemsize
        for stride, length in sorted(zip(owner.strides, owner.shape, strict=True)):
            if length > 1 and stride != expected:
                return None
            expected *= length
        _, layout = self.hooks.memory(owner)
        return None if layout is None or owner.dtype.hasobject else (layout.start, owner.nbytes)

    def flat(self, owner: Any, like: Any) -> Any:
        raw = np.ndarray.view(owner, np.ndarray).ravel(order="K").view(np.uint8)
        return raw[: raw.size - raw.size % like.itemsize].view(like.dtype)

    def zeros(self, size: int, like: Any) -> Any:
        return np.zeros(size, like.dtype)

    def strided(self, flat: Any, layout: MemoryLayout, *, parts: int = 0) -> Any:
        dtype = self.viewed_dtype(flat, parts)
        if 0 in layout.shape:
            return np.zeros(layout.shape, dtype)
        strides = [stride * dtype.itemsize for stride in layout.strides]
        return np.ndarray(layout.shape, dtype, flat, layout.start * dtype.itemsize, strides)

    def viewed_dtype(self, flat: Any, parts: int) -> np.dtype[Any]:
        """Return the dtype that `strided` gives its view."""
        if parts == 1:
            return np.dtype(part_of(DTYPES[self.dtype(flat)]).name)
        return np.dtype(f"c{2 * flat.itemsize}" if parts == 2 else flat.dtype)


def _widen_dtype(x: Any, target: str) -> Any:
    """Widen an argument if it is a dtype, in any of its spellings."""
    is_type = isinstance(x, type) and issubclass(x, np.generic)
    is_name = isinstance(x, str) and len(x) > 1  # a single letter is more likely an `order`
    if not (is_type or is_name or isinstance(x, np.dtype)):
        return x
    try:
        name = np.dtype(x).name
    except (TypeError, ValueError, SyntaxError):  # some other text, such as `einsum`'s
        return x
    return x if widened(name, target) == name else np.dtype(widened(name, target))


WIDENER = NumPyWidener()
