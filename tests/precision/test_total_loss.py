"""A value that has lost every digit is round, such as 0 or 1, and must not pass for a literal."""

import concurrent.futures
import ctypes

import numpy as np
import pytest

import arraycheck as ac

from support.precision import LIBRARIES, array, namespace

TINY = [1e-8, 2e-8]  # exp gives exactly 1 in float32
EACH = pytest.mark.parametrize("library", LIBRARIES)
BESIDE_NUMPY = pytest.mark.parametrize("library", LIBRARIES[1:])


def assert_skips(function, library, words):
    found = ac.accuracy(function)(namespace(library), array(library, TINY))
    assert not found.ok
    assert words in " ".join(found.skipped), found


@EACH
def test_a_cancellation_in_python(library):
    assert_skips(lambda xp, x: (xp.exp(x)[0].item() - 1) / x, library, "gave Python a rounded")


@EACH
def test_an_array_that_goes_through_a_list(library):
    def gain(xp, x):
        return xp.asarray(xp.exp(x).tolist(), dtype=x.dtype) - 1

    assert_skips(gain, library, "not traced" if library != "numpy" else "gave Python rounded")


@BESIDE_NUMPY
def test_an_array_that_numpy_computes(library):
    assert_skips(
        lambda xp, x: xp.asarray(np.exp(np.asarray(x)).tolist()) - 1, library, "not traced"
    )


@BESIDE_NUMPY
def test_an_array_from_another_thread(library):
    def gain(xp, x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(xp.exp, x).result() - 1

    assert_skips(gain, library, "not traced")


@pytest.mark.needs("torch")
def test_a_tensor_made_of_elements(torch):
    assert_skips(lambda xp, x: xp.tensor(list(x.exp())) - 1, "torch", "gave Python rounded")
    assert_skips(lambda xp, x: xp.tensor(x.exp().max().item()) - 1, "torch", "gave Python a")


@pytest.mark.needs("torch")
def test_an_empty_tensor_that_a_kernel_fills(torch):
    def copied(xp, x):
        source, target = x + 12345, xp.empty_like(x)
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return target * 2, source

    assert_skips(copied, "torch", "not traced has written")


@EACH
def test_literals_are_still_constants_after_a_number_is_logged(library):
    log = []

    def step(xp, x, low=0.25):
        log.append(np.float64((x / 3).sum().item()))
        table = xp.asarray([1.0, 1.0], dtype=x.dtype) + xp.asarray([low] * 2, dtype=x.dtype)
        return xp.where(x > 0, x, 0) * table + xp.zeros(2, dtype=x.dtype)

    found = ac.accuracy(step)(namespace(library), array(library, [0.3, 0.7]))
    assert found.ok, found


@pytest.mark.needs("torch")
def test_a_sparse_result_leaves_the_rest_compared(torch):
    found = ac.accuracy(lambda x: (x * 2, x.exp().to_sparse()))(torch.ones(2))
    assert (found.ok, found.error) == (False, 0)
    assert found.skipped[0].startswith("'result.1': it is sparse")
