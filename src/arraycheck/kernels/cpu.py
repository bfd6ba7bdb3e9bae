"""The launch of the SIMD kernel in ``backends/cpu``."""

import importlib.util
import warnings
from typing import Any

import numpy as np

from ..core.dtypes import DType
from ..core.partial import Partial
from . import settings

try:
    from . import _cpu
except ImportError as error:
    INSTRUCTION_SETS: tuple[str, ...] = ()
    if importlib.util.find_spec(f"{__package__}._cpu"):
        problem = f"arraycheck's CPU kernel did not load, so the slower core is used: {error}"
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
else:
    INSTRUCTION_SETS = _cpu.instruction_sets()

_KINDS = ("bool", "int", "uint", "float", "ufloat")  # in the order of `Kind` in block.hpp
_MIN_THREADED_SIZE = 1 << 17  # the kernel starts no thread for fewer elements of any type

# By dtype name and whether the bytes are native. ARRAYCHECK_SIMD is read when one is made.
_plans: dict[tuple[str, bool], object | None] = {}


def reduce(x: np.ndarray[Any, Any], dtype: DType, wanted: int) -> Partial | None:
    """Read `x`, whose bytes hold elements of `dtype`. None if the kernel cannot or may not."""
    key = (dtype.name, x.dtype.isnative)
    try:
        plan = _plans[key]
    except KeyError:
        plan = _plans[key] = _make_plan(dtype, swapped=not x.dtype.isnative)
    if not settings.kernels_allowed() or plan is None:
        return None
    threads = settings.max_threads() if x.size >= _MIN_THREADED_SIZE else 1
    return tuple.__new__(Partial, _cpu.reduce(plan, x, wanted, threads))


def _make_plan(dtype: DType, *, swapped: bool) -> object | None:
    if not INSTRUCTION_SETS or dtype.kind not in _KINDS or dtype.bits % 8:
        return None
    return _cpu.plan(
        settings.instruction_set(INSTRUCTION_SETS),
        _KINDS.index(dtype.kind),
        dtype.part_bytes,
        dtype.parts,
        dtype.mantissa,
        dtype.bias,
        dtype.max_finite,
        -1 if dtype.infinity is None else dtype.infinity,
        dtype.negative_zero_is_nan,
        swapped,
    )
