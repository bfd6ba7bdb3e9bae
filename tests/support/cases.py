"""Inputs that every kernel and the core must get right."""

import functools

import ml_dtypes
import numpy as np

from . import oracle

NUMPY_TYPES = [
    *("float64", "float32", "float16", "complex64", "complex128", "longdouble", "clongdouble"),
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]
# Whatever the installed ml_dtypes has, so that a type which it adds fails here until it is known.
ML_TYPES = [
    name for name in dir(ml_dtypes) if name.startswith(("float", "bf", "int", "uint", "comp", "bc"))
]
DTYPES = [*map(np.dtype, NUMPY_TYPES), *(np.dtype(getattr(ml_dtypes, n)) for n in ML_TYPES)]
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def part_type(dtype):
    return oracle.real_parts(np.zeros(1, dtype)).dtype


def width(dtype):
    if dtype.name == "bool":
        return 1
    return (ml_dtypes.iinfo if oracle.is_integer(dtype) else ml_dtypes.finfo)(dtype).bits


NARROW = [d for d in DTYPES if "complex" not in d.name and width(d) <= 16]


def every_pattern(dtype):
    return np.arange(2 ** width(dtype), dtype=f"u{dtype.itemsize}").view(dtype)


@functools.cache
def every_pattern_expected(dtype):
    return oracle.expected(every_pattern(dtype))


def special_values(part):
    if oracle.is_integer(part):
        low, high = (0, 1) if part.name == "bool" else _limits(ml_dtypes.iinfo(part))
        return np.array([low, high, 0], part)
    info = ml_dtypes.finfo(part)
    edges = [info.max, info.smallest_normal, info.smallest_subnormal, 0.0, np.inf, np.nan]
    with np.errstate(all="ignore"):
        wide = np.array(edges, np.longdouble if part.itemsize > 8 else np.float64)
        return np.concatenate([wide, -wide]).astype(part)


def _limits(info):
    return info.min, info.max


def random_values(rng, dtype, size):
    """Return values of one of several moods, with special ones strewn among them."""
    part = part_type(dtype)
    count = size * (dtype.itemsize // part.itemsize)
    with np.errstate(all="ignore"):
        if part.name == "bool":
            values = rng.random(count) < rng.random()
        elif part.itemsize <= 8 and (oracle.is_integer(part) or rng.random() < 0.2):
            top = 2 ** int(rng.integers(1, width(part) + 1) if rng.random() < 0.3 else width(part))
            values = rng.integers(top, size=count, dtype=f"u{part.itemsize}").view(part)
        else:
            info = ml_dtypes.finfo(part)
            power = rng.integers(info.minexp - info.nmant, info.maxexp) * (rng.random() < 0.5)
            normal = rng.standard_normal(count) + rng.choice([0, 0, 9, -9])
            wide = np.longdouble if part.itemsize > 8 else np.float64
            values = np.ldexp(normal.astype(wide), power).astype(part)
    specials = special_values(part)
    specials = specials[rng.random(specials.size) < 0.4]
    if specials.size:
        where = rng.random(count) < rng.choice([0, 1.5 / max(count, 1), 0.01, 0.5, 1])
        values[where] = rng.choice(specials, where.sum())
    return values.view(dtype)


def random_array(rng, dtype):
    """Return an array of random values, shape, strides, alignment and byte order."""
    ndim = int(rng.integers(5))
    most = rng.choice([20, 600, 12_000]) ** (1 / max(ndim, 1))
    shape = rng.integers(rng.random() > 0.05, most + 2, ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3], ndim)
    outer = shape * abs(steps) + rng.choice([0, 0, 3], ndim)
    values = random_values(rng, dtype, int(np.prod(outer)))
    if rng.random() < 0.2 and dtype.kind in "iufc" and dtype.isbuiltin == 1:
        values = values.astype(dtype.newbyteorder())
    if rng.random() < 0.2:
        values = unaligned(values)
    x = values.reshape(outer)[(*(slice(None, None, step) for step in steps), ...)]
    x = x[(*map(slice, shape), ...)].transpose(rng.permutation(ndim))
    if rng.random() < 0.15:
        axis = int(rng.integers(ndim + 1))
        x = np.broadcast_to(np.expand_dims(x, axis), (*x.shape[:axis], 3, *x.shape[axis:]))
    return x


def unaligned(values):
    memory = np.empty(values.nbytes + 1, np.uint8)
    memory[1:] = values.view(np.uint8)
    return memory[1:].view(values.dtype)


LAYOUTS = {
    "plain": lambda x: x,
    "offset": lambda x: x.reshape(-1)[1:],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "fortran": lambda x: x.T,
    "reversed": lambda x: x[::-1, :, ::-1],
    "strided": lambda x: x[:, ::2, 1::3],
    "cropped": lambda x: x[1:, 2:, :-1],
    "short rows": lambda x: x[:, :, 3:5],
    "broadcast": lambda x: np.broadcast_to(x[:, None, :1], (x.shape[0], 3, 4, x.shape[2])),
}


def span(x):
    """Return the bytes that `x` spans, and the offset of its first element in them."""
    if not x.size:
        return np.empty(0, np.uint8), 0
    low, high = np.lib.array_utils.byte_bounds(x)
    start = x.__array_interface__["data"][0] - low
    lowest = x[(*(slice(-1, None) if s < 0 else slice(1) for s in x.strides), ...)]
    first_bytes = lowest.reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first_bytes, (high - low,), (1,)).copy(), start
