import numpy as np
import pytest

from arraycheck.testing import assert_accurate

SMALL = np.float32([1e-6, 3e-6])


def naive(x):
    return np.log(1 + x)


def test_the_failure_names_the_line_and_the_remedy():
    assert_accurate(np.log1p, (SMALL,))
    with pytest.raises(AssertionError, match=r"(?s)return np.log\(1 \+ x\).*write log1p"):
        assert_accurate(naive, (SMALL,))


def test_rtol():
    assert_accurate(naive, [SMALL], rtol=0.1)
    with pytest.raises(AssertionError, match=r"rtol 0\.01"):
        assert_accurate(naive, [SMALL], rtol=0.01)


def test_what_was_not_compared_fails():
    with pytest.raises(AssertionError, match="no wider reference"):
        assert_accurate(np.log1p, (SMALL.astype(np.float64),))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        assert_accurate(naive, SMALL)
    with pytest.raises(TypeError, match="takes a function"):
        assert_accurate(SMALL)
