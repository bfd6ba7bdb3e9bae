import array
import enum
import math

import numpy as np
import pytest

import arraycheck as ac

from support import oracle

NAN = math.nan


@pytest.mark.parametrize(
    "x",
    [
        1.5,
        NAN,
        -7,
        True,
        complex(1, NAN),
        [0, 0.1, NAN],
        ((1, 2), [3, 2**62]),
        [[1j, 2], [math.inf, 0]],
        [np.float16(1e-7), np.float16(2)],
        np.float32(NAN),
        np.uint64(2**64 - 1),
        range(5),
        array.array("f", [1, NAN]),
        memoryview(np.array([[1, NAN]])),
        enum.IntEnum("Colour", "RED").RED,
    ],
    ids=lambda x: type(x).__name__,
)
def test_numbers_and_lists_of_them(x):
    oracle.assert_matches(ac.stats(x), np.asarray(x))


def test_integers_that_numpy_would_round_stay_exact():
    assert ac.stats([-1, 2**63 + 1]).max == 2**63 + 1
    assert ac.stats([0.5, 2**53 + 1]).max == 2**53 + 1
    s = ac.stats([10**400, -(10**400), NAN])
    assert (s.min, s.max, s.mean, s.num_nan) == (-(10**400), 10**400, 0, 1)


def test_a_list_with_text_in_it_is_not_turned_into_strings():
    assert ac.stats([1.0, "nan", NAN]).num_nan == 1


def test_masked_elements_are_left_out():
    rng = np.random.default_rng(0)
    data = rng.integers(-5, 5, (900, 1000)).astype(np.float32)
    mask = rng.random(data.shape) < 0.5
    data[mask] = NAN
    data[800, 7], mask[800, 7] = math.inf, False
    s = ac.stats(np.ma.masked_array(data, mask))
    right = oracle.expected(data[~mask]) | {"shape": (900, 1000), "first_bad": (800, 7)}
    oracle.assert_matches(s, data, right=right)
    assert not ac.has_nan(np.ma.masked_array(data, mask))


def test_masked_arrays_with_no_mask_or_no_axes():
    assert ac.stats(np.ma.masked_array([1, NAN])).first_bad == (1,)
    assert ac.stats(np.ma.masked_array(NAN, False)).first_bad == ()
    assert ac.stats(np.ma.masked).size == 0


def test_a_read_only_memmap(tmp_path):
    x = np.array([[1, 2], [NAN, 4]], ">f4")
    x.tofile(tmp_path / "x.bin")
    oracle.assert_matches(ac.stats(np.memmap(tmp_path / "x.bin", ">f4", "r", shape=(2, 2))), x)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kernel", ["auto", "array-api"])
def test_a_matrix(kernel, monkeypatch):
    monkeypatch.setenv("ARRAYCHECK_KERNEL", kernel)
    assert ac.stats(np.matrix([[1, 2], [3, NAN]])).first_bad == (1, 1)


def test_a_structured_array_is_a_tree_of_its_fields():
    x = np.zeros(3, [("id", "u1"), ("position", "f8", (2,)), ("label", "U3")])
    x["position"][2, 1] = NAN
    s = ac.stats(x, skip_unknown=True)
    assert (s.leaves["position"].first_bad, s.skipped) == ((2, 1), ("label",))


def test_longdouble_beyond_float64():
    if np.finfo(np.longdouble).maxexp <= 1024:
        pytest.skip("longdouble is float64 here")
    huge = np.longdouble("1e4000")
    s = ac.stats(np.array([huge, -huge, 3]))
    assert (s.ok, s.max, s.norm) == (True, huge, math.inf)
    assert "-1e+4000 to 1e+4000" in repr(s).replace(".e", "e")
