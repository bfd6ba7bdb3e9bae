"""The right answer, in exact arithmetic. It shares no code and no table with the package."""

import collections
import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np

TINIEST = Fraction(1, 2**1074)
HUGE = Fraction(sys.float_info.max)


def is_integer(dtype):
    return dtype.name.startswith(("int", "uint", "bool"))


def real_parts(x):
    """Return the elements in C order, a row each, with a column for each part."""
    flat = np.ascontiguousarray(x).reshape(-1)
    if not flat.dtype.isnative:
        flat = flat.astype(flat.dtype.newbyteorder())
    if "complex" not in flat.dtype.name:
        return flat[:, None]
    part = {"complex32": np.float16, "bcomplex32": ml_dtypes.bfloat16}.get(flat.dtype.name)
    return flat.view(part or flat.real.dtype).reshape(-1, 2)


def expected(x):
    """Return the exact fields for a NumPy array, with `mean` and `norm` as fractions."""
    x = np.asarray(x)
    parts = real_parts(x)
    if is_integer(parts.dtype):
        wide = parts.astype(np.uint64 if parts.dtype.name.startswith("u") else np.int64)
        subnormal = np.zeros(parts.shape, bool)
    else:
        with np.errstate(all="ignore"):
            wide = parts.astype(np.longdouble if parts.itemsize > 8 else np.float64)
        min_normal = wide.dtype.type(ml_dtypes.finfo(parts.dtype).smallest_normal)
        subnormal = (wide != 0) & (np.abs(wide) < min_normal)

    nan = np.isnan(wide).any(axis=1)
    inf = np.isinf(wide).any(axis=1) & ~nan
    first_infinite_part = np.where(np.isinf(wide[:, 0]), wide[:, 0], wide[:, -1])
    bad = nan | inf
    values = collections.Counter(wide[~bad].reshape(-1).tolist())
    terms = values.total()

    # Every value is a whole number of these units.
    ratios = [(*value.as_integer_ratio(), times) for value, times in values.items()]
    unit = max((denominator for _, denominator, _ in ratios), default=1)
    whole = [(numerator * (unit // denominator), times) for numerator, denominator, times in ratios]
    squares = sum(value * value * times for value, times in whole)
    return {
        "shape": x.shape,
        "size": x.size,
        "dtype": x.dtype.name,
        "num_nan": int(nan.sum()),
        "num_inf": int(inf.sum()),
        "num_posinf": int((inf & (first_infinite_part > 0)).sum()),
        "num_neginf": int((inf & (first_infinite_part < 0)).sum()),
        "num_zero": int((wide == 0).all(axis=1).sum()),
        "num_subnormal": int((subnormal.any(axis=1) & ~bad).sum()),
        "first_bad": tuple(np.argwhere(bad.reshape(x.shape))[0].tolist()) if bad.any() else None,
        "ok": not bad.any(),
        "min": min(values, default=None),
        "max": max(values, default=None),
        "mean": Fraction(sum(value * times for value, times in whole), unit * max(terms, 1)),
        "magnitude": Fraction(sum(abs(v) * times for v, times in whole), unit * max(terms, 1)),
        "norm": Fraction(math.isqrt(squares << 200), unit << 100),
    }


def contract_tolerance(dtype):
    part_bytes = dtype.itemsize // (2 if "complex" in dtype.name else 1)
    return 1e-12 if part_bytes >= 8 else 1e-6


def assert_matches(s, x, tolerance=None, right=None):
    """Assert that the statistics `s` are those of the NumPy array `x`."""
    x = np.asarray(x)
    right = dict(right or expected(x))
    low, high = right.pop("min"), right.pop("max")
    mean, magnitude, norm = right.pop("mean"), right.pop("magnitude"), right.pop("norm")
    assert {field: getattr(s, field) for field in right} == right
    if low is None:
        assert all(map(math.isnan, (s.min, s.max, s.mean)))
        assert s.norm == 0
        return
    assert (s.min, s.max) == (low, high)
    if x.dtype.name not in ("float128", "complex256"):
        assert type(s.min) is type(s.max) is (int if is_integer(x.dtype) else float)
    tolerance = Fraction(tolerance or contract_tolerance(x.dtype))
    _assert_near(s.mean, mean, tolerance * magnitude)
    _assert_near(s.norm, norm, tolerance * norm)


def _assert_near(got, right, error):
    assert type(got) is float
    if math.isinf(got):
        assert (right if got > 0 else -right) + error > HUGE
    else:
        assert abs(Fraction(got) - right) <= error + TINIEST, (got, float(right))
