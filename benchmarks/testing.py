"""The speed and memory of `assert_close` beside NumPy's, and the cost of a large `check_grad`."""

import contextlib
import itertools
import tracemalloc

import numpy as np
from timing import machine, race, row, section

from arraycheck.testing import assert_close, check_grad

rng = np.random.default_rng(0)
expected = rng.standard_normal((2**13, 2**13), np.float32)
close = expected * np.float32(1 + 1e-6)
one_off = close.copy()
one_off[-1, -1] += 1
PAIRS = {
    "close": (close, expected),
    "one value wrong": (one_off, expected),
    "every value wrong": (-expected, expected),
    "close, both transposed": (close.T, expected.T),
}


def quietly(check, *args, **options):
    with contextlib.suppress(AssertionError):
        check(*args, **options)


def speed():
    section("`assert_close` on 2^26 float32 values.", "times `assert_allclose`")
    for work, pair in PAIRS.items():
        calls = {
            "ours": lambda pair=pair: quietly(assert_close, *pair),
            "numpy": lambda pair=pair: quietly(np.testing.assert_allclose, *pair, 1e-5, 1e-6),
        }
        seconds = race(calls, rounds=3)
        row(work, seconds["ours"] / seconds["numpy"], 0.33 if work == "close" else None)


def memory():
    section("Its footprint.", "extra MB")
    for work, pair in PAIRS.items():
        tracemalloc.start()
        quietly(assert_close, *pair)
        row(work, tracemalloc.get_traced_memory()[1] / 1e6, 64)
        tracemalloc.stop()


def evaluations():
    section("`check_grad` of tanh on 10^6 float32 values.", "calls of `fn` and `vjp`")
    x = rng.standard_normal(10**6)
    for work, factor in {"right": 1, "one value 2% off, and found": 1.02}.items():
        calls = itertools.count()

        def tanh(x, calls=calls):
            next(calls)
            return np.tanh(x)

        def vjp(g, x, factor=factor):
            gradient = g * (1 - tanh(x) ** 2)
            gradient[765_432] *= factor
            return gradient

        quietly(check_grad, tanh, (x,), vjp=vjp, backends="numpy", dtypes="float32")
        row(work, next(calls), 99)


if __name__ == "__main__":
    print(f"{machine()}; numpy {np.__version__}")
    speed()
    memory()
    evaluations()
