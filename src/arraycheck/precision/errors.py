"""The relative error of an array against its reference.

The error is the largest difference of any element, over the largest magnitude in the reference. It
is not an average, so one wrong element counts in full.

That measure overlooks wrong elements that are much smaller than the rest. They cannot simply be
held to their own size: in any product of matrices a few elements are near zero by chance, and have
no correct digit. Chance has a signature, though. It gives a relative error of `e` or more to a
share of the elements that is proportional to ``1 / e``, so that the product of the two is about the
rounding noise. If that product exceeds the tolerance, and is several times the error of the large
elements, the small ones are wrong for a reason, and their own relative error is the array's.
"""

import math
from typing import NamedTuple

import numpy as np

from ..core.blocks import HostArray
from ..instrument.widening import REFERENCE, bits_of, is_float
from .program import limits_of

_CHUNK = 1 << 15  # elements, so that the temporary arrays stay in the cache
# Beside numbers of size 1, a smaller one than this may be only float64's own rounding of zero.
RESOLUTION = 2.0**-46
_BEYOND_CHANCE = 5  # times the rounding noise
_MIN_LONE_ERROR = 0.01
_NO_INDICES = np.empty(0, np.intp)


class Discrepancy(NamedTuple):
    """How an array differs from its reference."""

    error: float
    position: int = 0  # the flat index of an element that has that error
    largest_difference: float = 0.0
    scale: float = 0.0  # the largest finite magnitude in the reference
    has_nan: bool = False  # in the reference, so that some elements were not compared
    # The flat indices of the small elements that are wrong, if chance may explain them.
    small: HostArray = _NO_INDICES


def default_rtol(dtype: str) -> float:
    """Return the error that an ordinary program explains: three digits, or half if that is less."""
    epsilon = limits_of(dtype).epsilon
    return min(1000 * epsilon, math.sqrt(epsilon))


def is_noise(reference: HostArray | float, difference: HostArray | float, dtype: str) -> HostArray:
    """Whether a reference is so far below an error that it is only float64's own rounding of 0."""
    return np.asarray(reference <= difference * 100 * 2.0 ** (bits_of(dtype) - bits_of(REFERENCE)))


def as_wide(x: HostArray) -> HostArray:
    """Return an array in float64, or in complex128."""
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def difference(actual: HostArray, reference: HostArray) -> HostArray:
    """Return the absolute differences: 0 for the same Inf or for two NaN, and Inf for one."""
    actual, reference = as_wide(actual), as_wide(reference)
    distance = np.asarray(abs(actual - reference))
    if distance.size and not np.isfinite(distance.max()):
        is_same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
        distance = np.where(is_same, 0.0, np.where(np.isnan(distance), np.inf, distance))
    return distance


def measure(actual: HostArray, reference: HostArray, narrowest: str, rtol: float) -> Discrepancy:
    """Compare two arrays of one shape. `narrowest` is the type that the program rounded to."""
    actual, reference = actual.reshape(-1), reference.reshape(-1)
    if not is_float(actual.dtype.name):
        differs = actual != reference
        return Discrepancy(1.0, int(differs.argmax())) if differs.any() else Discrepancy(0.0)
    # The result's own type cannot hold smaller numbers with all their digits.
    smallest = limits_of(actual.dtype.name).smallest_normal
    largest, position, scale, has_nan = 0.0, 0, 0.0, False
    indices = [_NO_INDICES]
    errors: list[HostArray] = [np.empty(0)]
    sizes: list[HostArray] = [np.empty(0)]
    for start in range(0, actual.size, _CHUNK):
        exact = reference[start : start + _CHUNK]
        distance, size = difference(actual[start : start + _CHUNK], exact), abs(as_wide(exact))
        if not np.isfinite(top := size.max()):
            has_nan |= bool(np.isnan(top))
            size = np.where(np.isfinite(size), size, 0.0)
            top = size.max()
        scale, worst = max(scale, float(top)), int(distance.argmax())
        if distance[worst] > largest:
            largest, position = float(distance[worst]), start + worst
        wrong = np.flatnonzero(distance > rtol * size)
        if wrong.size:
            distance, size = distance[wrong], size[wrong]
            counts = (size >= smallest) & ~is_noise(size, distance, narrowest)
            indices.append(start + wrong[counts])
            errors.append(distance[counts] / size[counts])
            sizes.append(size[counts])
    error = largest / scale if scale else math.inf if largest else 0.0
    found = Discrepancy(error, position, largest, scale, has_nan)
    if error > max(rtol, 0.5):
        return found
    counts = np.concatenate(sizes) > scale * RESOLUTION
    small = np.concatenate(indices)[counts], np.concatenate(errors)[counts]
    return _with_small(found, *small, actual.size, rtol)


def _with_small(
    found: Discrepancy, indices: HostArray, errors: HostArray, size: int, rtol: float
) -> Discrepancy:
    """Count the elements that are wrong for their own size, if chance does not explain them."""
    if not indices.size:
        return found
    order = np.argsort(-errors)
    # The share leaves out the element itself, since the worst of all may be anything by chance.
    products = np.minimum(errors[order], 1.0) * np.arange(order.size) / size
    if products.max() <= max(rtol, _BEYOND_CHANCE * found.error):
        return found._replace(small=indices[errors > _MIN_LONE_ERROR])
    # Go by an element in the middle of those that are wrong, which owes nothing to chance.
    middle = order[products.argmax() // 2]
    return found._replace(error=float(errors[middle]), position=int(indices[middle]))
