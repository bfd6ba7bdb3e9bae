"""Every route against the exact oracle."""

import itertools
import math
import zlib

import numpy as np
import pytest

import arraycheck as ac

from support import cases
from support.routes import verify

NAN, INF = math.nan, math.inf


def dtypes_of(route, among=cases.DTYPES):
    found = [dtype for dtype in among if route.has(dtype)]
    assert found
    return found


def named(route, *names):
    return dtypes_of(route, [cases.BY_NAME[name] for name in names if name in cases.BY_NAME])


def test_every_8_and_16_bit_pattern(route, subtests):
    for dtype in dtypes_of(route, cases.NARROW):
        with subtests.test(dtype.name):
            verify(route, cases.every_pattern(dtype), cases.every_pattern_expected(dtype))


def test_each_pattern_is_decoded_to_its_own_value(route, subtests):
    """In a sum over all patterns the small ones vanish; alone, or by the binade, they cannot."""
    for dtype in dtypes_of(route, cases.NARROW):
        groups = cases.every_pattern(dtype).reshape(min(256, 2 ** cases.width(dtype)), -1)
        with subtests.test(dtype.name):
            for group in groups[:: 1 if route.examples > 20 else 7]:
                verify(route, group)


def test_random_arrays(route, subtests):
    for dtype in dtypes_of(route):
        for example in range(route.examples):
            seed = zlib.crc32(f"{dtype.name} {example}".encode())
            with subtests.test(dtype.name, seed=seed):
                verify(route, cases.random_array(np.random.default_rng(seed), dtype))


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_first_bad_is_in_c_order_in_any_layout(route, layout):
    rng = np.random.default_rng(1)
    for density in (0, 0.0003, 0.3):
        x = rng.integers(-9, 9, (7, 11, 300)).astype(np.float32)
        x[rng.random(x.shape) < density] = NAN
        x[rng.random(x.shape) < density] = -INF
        verify(route, cases.LAYOUTS[layout](x))


def test_a_lone_bad_value_is_found_at_any_place(route):
    sizes = [*range(1, 70), 255, 256, 257, 4095, 4096, 4097, 8193] if route.examples > 20 else [67]
    for dtype in named(route, "float64", "float32", "float16", "bfloat16", "float8_e4m3fnuz"):
        for size in sizes:
            for place in {0, size // 2, size - 1}:
                x = np.ones(size, dtype)
                x[place] = NAN
                assert verify(route, x).first_bad == (place,)


def test_the_smallest_cases(route):
    s = verify(route, np.array([0, 0.1, NAN], np.float32))
    assert (s.num_nan, s.num_inf, s.num_zero, s.first_bad, s.ok) == (1, 0, 1, (2,), False)
    s = verify(route, np.array([0, INF, 0.5], np.float32))
    assert (s.num_nan, s.num_posinf, s.min, s.max, s.mean, s.norm) == (0, 1, 0, 0.5, 0.25, 0.5)
    assert verify(route, np.array(NAN, np.float32)).first_bad == ()
    assert verify(route, np.empty((3, 0, 2), np.float32)).ok


def test_order_does_not_matter(route):
    for values in itertools.permutations([NAN, 1, -2, -0.0]):
        s = verify(route, np.array(values, np.float32))
        assert (s.min, s.max) == (-2, 1)
    for zeros in ([0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]):
        s = verify(route, np.array(zeros, np.float32))
        assert (repr(s.min), repr(s.max)) == ("0.0", "0.0")


def test_every_pair_of_special_complex_parts(route):
    for dtype in named(route, "complex64", "complex128", "complex32", "bcomplex32", "complex256"):
        specials = cases.special_values(cases.part_type(dtype))
        pairs = np.stack(np.meshgrid(specials, specials), axis=-1).reshape(-1).view(dtype)
        verify(route, pairs)
        for i in range(0, pairs.size, 1 if route.examples > 20 else 5):
            verify(route, pairs[i : i + 1])


def test_sums_neither_overflow_nor_underflow(route):
    for dtype in named(route, "float64", "float32", "bfloat16"):
        largest, _, least = cases.special_values(dtype)[:3]
        for value in (largest, least):
            assert verify(route, np.full(5000, value, dtype)).mean == float(value)
        # Neighbouring blocks at scales far apart, in both orders.
        steps = np.repeat(np.array([least, 1, largest, 0, least, 1], dtype), 4500)
        verify(route, steps)
        verify(route, steps[4500 * 3 :])
    if route.has(np.dtype("float64")):
        s = verify(route, np.full(4, 1e308))
        assert (s.mean, s.norm) == (1e308, INF)
        assert verify(route, np.array([3e-200, 4e-200])).norm == pytest.approx(5e-200, 1e-15, 0)


def test_extreme_integers_are_exact(route):
    for dtype in named(route, "int64", "uint64", "int32", "uint32"):
        info = np.iinfo(dtype)
        s = verify(route, np.array([info.max - 1, info.min + 1] * 40, dtype))
        assert (s.min, s.max) == (info.min + 1, info.max - 1)


def test_a_large_array_across_chunks_and_threads(route):
    rng = np.random.default_rng(2)
    x = (rng.integers(1, 200, (1100, 1200)) / 7).astype(np.float32)
    x[900, 3], x[17, 1100] = NAN, INF
    assert verify(route, x).first_bad == (17, 1100)
    assert verify(route, x.T).first_bad == (3, 900)


def test_the_same_call_gives_the_same_bits_and_changes_nothing(route):
    x = np.random.default_rng(3).standard_normal((300, 400), np.float32)
    x[5, 5] = NAN
    before = x.tobytes()
    array = route.put(x)
    assert ac.stats(array) == ac.stats(array)
    assert x.tobytes() == before
