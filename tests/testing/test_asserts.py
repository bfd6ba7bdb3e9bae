"""assert_finite and assert_close."""

import collections
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.testing import assert_close, assert_finite


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_close(*args, **options)
    return str(caught.value)


def test_assert_finite_names_each_bad_leaf_whatever_the_level():
    tree = {"a": np.ones(2), "b": np.array([1, np.nan]), "c": [0.0, -np.inf]}
    with ac.options(level="off"), pytest.raises(AssertionError) as caught:
        assert_finite(tree)
    head, b, c = str(caught.value).splitlines()
    assert head == "not finite: 2 of 3 leaves"
    assert b.startswith("  b: float64[2] cpu | 1 NaN, first at [1]")
    assert c.startswith("  c: float64[2] cpu | 1 -Inf, first at [1]")
    with pytest.raises(AssertionError, match="1 of 3 leaves"):
        assert_finite(tree, allow="-inf")
    assert_finite(tree, allow=("nan", "inf"))


@pytest.mark.parametrize("tree", [{}, {"grad": None}, []])
def test_a_tree_with_no_arrays_does_not_pass(tree):
    with pytest.raises(AssertionError, match="nothing was checked"):
        assert_finite(tree)
    assert "nothing was compared" in failure(tree, tree)


def test_the_message():
    expected = np.float32([[1, 100, 0.001], [4, 5, 6], [np.inf, np.nan, 9]])
    actual = expected.copy()
    actual[0, 1:], actual[1, 0], actual[2, 0] = (101, 0.002), np.nan, -np.inf
    assert failure(actual, expected).splitlines() == [
        "not close: float32[3, 3]: 5 of 9 values differ (55.6%), with atol=1e-06, rtol=1e-05",
        "  NaN in actual only: 1, first at [1, 0]: actual nan, expected 4.0",
        "  NaN in both: 1, first at [2, 1]: actual nan, expected nan; equal_nan=True accepts these",
        "  Inf mismatch: 1, first at [2, 0]: actual -inf, expected inf",
        "  finite values that differ: 2",
        "  worst absolute error 1 at [0, 1]: actual 101.0, expected 100.0",
        "  worst relative error 1 at [0, 2]: actual 0.002, expected 0.001",
        "  worst ULP error 8.389e+06 (float32) at [0, 2]: actual 0.002, expected 0.001",
        "  the finite values would pass with atol=1, or rtol=1, or mismatch_fraction=0.23",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_each_suggested_tolerance_passes_and_is_tight(seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal(1000)
    actual = expected + 1e-3 * rng.standard_normal(1000) * (rng.random(1000) < 0.1)
    remedies = re.findall(r"(\w+)=([\d.e+-]+)", failure(actual, expected).splitlines()[-1])
    assert [name for name, _ in remedies] == ["atol", "rtol", "mismatch_fraction"]
    for name, value in remedies:
        assert_close(actual, expected, **{name: float(value)})
        failure(actual, expected, **{name: 0.9 * float(value)})


@pytest.mark.parametrize(
    ("dtype", "atol", "rtol"),
    [
        (np.float64, 1e-12, 1e-10),
        (np.complex128, 1e-12, 1e-10),
        (np.longdouble, 1e-12, 1e-10),
        (np.float32, 1e-6, 1e-5),
        (np.complex64, 1e-6, 1e-5),
        (np.float16, 1e-5, 2e-3),
        (ml_dtypes.bfloat16, 1e-5, 1.6e-2),
        (ml_dtypes.float8_e4m3fn, 2**-9, 0.125),
        (ml_dtypes.float8_e5m2, 2**-16, 0.25),
    ],
)
def test_the_defaults_are_those_of_the_less_precise_side(dtype, atol, rtol):
    zero, two = np.zeros(1, dtype), np.full(1, 2, dtype)
    assert_close([0.99 * atol], zero)
    failure([1.01 * atol], zero)
    assert_close([2 + 0.99 * (atol + 2 * rtol)], two)
    failure([2 + 1.01 * (atol + 2 * rtol)], two)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("scale", [1.0, 1e-42])
def test_the_count_agrees_with_the_formula_at_its_edge(dtype, scale):
    rng = np.random.default_rng(0)
    rtol = 8 * float(ml_dtypes.finfo(dtype).eps) if scale == 1 else 0.01
    scale = scale if np.dtype(dtype).itemsize > 2 else 1.0
    expected = (scale * rng.standard_normal(100_000)).astype(dtype)
    e = expected.astype(float)
    actual = (e * (1 + rtol * rng.uniform(0.9, 1.1, e.size))).astype(dtype)
    count = np.count_nonzero(np.abs(actual.astype(float) - e) > rtol * np.abs(e))
    assert f" {count:,} of 100,000 " in failure(actual, expected, atol=0, rtol=rtol)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("start", [1.0, 0.0, -2.0])
def test_ulps_are_counted_across_binades_and_zero(dtype, start):
    low = high = np.array([start], dtype)
    for _ in range(3):
        low = np.nextafter(low, np.array(-9, dtype))
        high = np.nextafter(high, np.array(9, dtype))
    assert "worst ULP error 6 " in failure(low, high, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62])),
        (np.uint64([2**64 - 1]), np.uint64([2**64 - 2])),
        (np.uint64([2**63]), np.int64([2**63 - 1])),
        (np.int64([-(2**63)]), np.int64([1 - 2**63])),
        (np.int32([2**30 + 1]), np.int32([2**30])),
        (10**40 + 1, 10**40),
        (2**63, np.int64(2**63 - 1)),
        (np.array([True]), np.array([False])),
    ],
)
def test_integers_compare_exactly(a, b):
    assert "worst absolute error 1" in failure(a, b)
    assert_close(a, a)
    assert_close(a, b, atol=1)


def test_integers_neither_wrap_nor_round():
    assert "error 1.845e+19" in failure(np.uint64([2**64 - 1]), np.int64([-1]))
    assert "error 255 " in failure(np.int8([127]), np.int8([-128]))
    assert "error 1 " in failure(np.int64([2**53 + 1]), np.float64([2**53]), atol=0, rtol=0)
    assert_close(np.int64([2**53 + 2, -1]), np.float64([2**53 + 2, -1]), atol=0, rtol=0)


def test_no_tolerance_or_fraction_excuses_a_nan_or_inf():
    x = np.zeros(100)
    for bad in (np.nan, np.inf):
        y = np.where(np.arange(100) == 7, bad, x)
        for pair in ((x, y), (y, x)):
            options = {"atol": 1e300, "rtol": 1e300, "mismatch_fraction": 0.9, "equal_nan": True}
            assert "1, first at [7]" in failure(*pair, **options)
        assert_close(y, y, equal_nan=True)


def test_differences_that_overflow():
    failure(np.float32([3e38]), np.float32([-3e38]))
    failure(np.float64([1.7e308]), np.float64([-1.7e308]))
    failure(np.complex64([3e38 + 2e38j]), np.complex64([3e38 + 3e38j]))


def test_the_fraction_is_a_limit_that_may_be_reached():
    actual = np.where(np.arange(100) < 29, 1.0, 0.0)
    assert_close(actual, np.zeros(100), mismatch_fraction=0.29)
    failure(actual, np.zeros(100), mismatch_fraction=0.28)


@pytest.mark.parametrize("other", [1.0, np.ones(1), np.ones((1, 3)), np.ones(0)])
def test_nothing_is_broadcast(other):
    assert "the shapes differ: actual float64[3], expected float64[" in failure(np.ones(3), other)


def test_trees():
    point = collections.namedtuple("point", "x y")
    actual = {"a": [np.ones(2), 2.0], "p": point(np.ones(1), 3.0), "name": "n", "none": None}
    expected = {"p": ([1.0], 3), "a": ([1, 1], np.float32(2)), "name": "n", "none": None}
    assert_close(actual, expected)
    expected |= {"a": ([1, 5],), "name": "m", "none": np.ones(1), "more": 1.0, "p": np.ones(2)}
    lines = [line for line in failure(actual, expected).splitlines() if line[2] != " "]
    assert lines == [
        "not close: 6 of 6 leaves",
        "  a.0: float64[2] against int64: 1 of 2 values differ (50%), with atol=1e-12, rtol=1e-10",
        "  a.1: only in actual",
        f"  p: actual is a {point.__module__}.point, expected is a numpy.ndarray",
        "  name: actual is 'n', expected is 'm'",
        "  none: actual is None, expected is a numpy.ndarray",
        "  more: only in expected",
    ]


def test_tolerances_by_dtype():
    actual = {"h": np.float16([1.1]), "s": np.float32([1.1])}
    message = failure(actual, {"h": [1.0], "s": [1.0]}, rtol={np.float16: 0.2})
    assert message.startswith("not close: 1 of 2 leaves\n  s: ")


def test_layouts_and_byte_orders_do_not_matter():
    x = np.arange(3 * 700 * 800.0).reshape(3, 700, 800)
    y = np.asfortranarray(x).astype(">f8")
    assert_close(x, y)
    y[2, 650, 3] += 1
    assert "1 of 1,680,000" in (message := failure(x[:, ::-1], y[:, ::-1]))
    assert "at [2, 49, 3]" in message
    assert "at [3, 650, 2]" in failure(x.T, np.ascontiguousarray(y, float).T)


@pytest.mark.parametrize("factor", [1, 2])
def test_memory_does_not_grow_with_the_arrays(factor):
    x = np.ones((2048, 2048), np.float32).T
    y = x * factor
    tracemalloc.start()
    try:
        assert_close(x, y, mismatch_fraction=0) if factor == 1 else failure(x, y)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("actual", "options", "error", "message"),
    [
        (1.0, {"atol": -1}, ValueError, "atol must be at least 0"),
        (1.0, {"rtol": np.nan}, ValueError, "rtol must be at least 0"),
        (1.0, {"rtol": "1"}, TypeError, "rtol must be a number"),
        (1.0, {"rtol": {"half": 1}}, ValueError, "rtol has 'half', which is not a dtype"),
        (1.0, {"mismatch_fraction": 1}, ValueError, "less than 1"),
        (object(), {}, TypeError, "cannot compare 'actual': object is not an array"),
        (np.ma.masked_equal([1, 2], 2), {}, TypeError, "masked elements; pass x.filled"),
    ],
)
def test_bad_input(actual, options, error, message):
    with pytest.raises(error, match=message):
        assert_close(actual, 1.0, **options)


def test_a_tree_that_contains_itself():
    loop = {}
    loop["again"] = loop
    with pytest.raises(ValueError, match="contains itself"):
        assert_close(loop, loop)


@pytest.mark.needs("cross")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32"])
def test_any_two_libraries(dtype, torch, jax):
    values = np.float32([[1, 2, 4], [8, 16, 0]])
    tensor = torch.tensor(values.T.copy()).to(getattr(torch, dtype)).T
    array = jax.device_put(values.astype(dtype), jax.devices()[-1])
    assert_close({"w": tensor}, {"w": array})
    values[1, 1] = 32
    assert re.search(r"at \[1, 1\]: actual 16(\.0)?, expected 32", failure(tensor, values))
    assert "at [1, 1]" in failure(values, array)


@pytest.mark.needs("torch")
def test_modules(torch):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    assert "weight: float32[2, 2]" in failure(first, second)
    second.load_state_dict(first.state_dict())
    assert_close(first, second)
    assert_close(first, second.state_dict())
    with pytest.raises(TypeError, match="it is sparse; pass a dense copy"):
        assert_close(torch.eye(2).to_sparse(), torch.eye(2))


@pytest.mark.needs("jax")
def test_traced_values_are_refused(jax):
    for check in (assert_finite, lambda x: assert_close(x, x)):
        with pytest.raises(TypeError, match="being traced"):
            jax.jit(check)(1.0)


@pytest.mark.needs("jax")
def test_keys_must_be_equal(jax):
    first, second = ({"w": 1.0, "key": jax.random.key(seed)} for seed in (0, 1))
    assert_close(first, first)
    assert "key: the key<fry> arrays differ" in failure(first, second)


@pytest.mark.needs("dask")
def test_dask():
    import dask.array as da

    assert_close(da.arange(10.0, chunks=3), np.arange(10))
    assert "at [9]" in failure(da.arange(10.0, chunks=3), np.minimum(np.arange(10), 8))
