"""Textbook and real-world losses of digits in each library, with mpmath as the truth."""

import functools
import importlib
import inspect

import mpmath
import numpy as np
import pytest

import arraycheck as ac

from support import formulas, programs
from support.precision import array, assert_blames, namespace, on_host

CASES = formulas.CASES | programs.CASES
# JAX takes a second to compile each case, so by default it runs one of each kind.
QUICK_ON_JAX = set({case.kind: case for case in CASES.values() if "jax" in case.libraries}.values())


def parameter(name, case, library):
    needs = "jax:thorough" if library == "jax" and case not in QUICK_ON_JAX else library
    return pytest.param(case, library, id=f"{name}-{library}", marks=pytest.mark.needs(needs))


EACH = pytest.mark.parametrize(
    ("case", "library"),
    [parameter(name, case, library) for name, case in CASES.items() for library in case.libraries],
)


@functools.cache
def truth_of(case):
    with mpmath.workdps(50):
        exact = [
            np.frompyfunc(mpmath.mpf, 1, 1)(on_host(x.astype(case.dtype))) for x in case.inputs
        ]
        return np.array(case.truth(mpmath, *(x.tolist() for x in exact)), np.float64)


def true_errors(result, case):
    """Return the largest error over the largest value, and the largest error of an element."""
    truth = truth_of(case)
    difference = abs(on_host(result) - truth)
    is_zero = truth == 0
    return difference.max() / abs(truth).max(), (difference[~is_zero] / abs(truth[~is_zero])).max()


def prepared(function, case, library):
    # Python's loops run eagerly, since they would take long to compile.
    if library == "jax" and "\n        for " not in inspect.getsource(function):
        function = importlib.import_module("jax").jit(function, static_argnums=0)
    return function, [namespace(library), *(array(library, x, case.dtype) for x in case.inputs)]


@EACH
def test_the_unstable_form_is_blamed_on_its_line(case, library):
    function, inputs = prepared(case.unstable, case, library)
    found = ac.accuracy(function, rtol=getattr(case, "rtol", None))(*inputs)
    assert_blames(found, case.kind)
    assert len(found.culprits) == 1, found
    assert case.remedy in found.culprits[0].remedy
    with np.errstate(all="ignore"):
        of_array, of_element = true_errors(function(*inputs), case)
    assert 0.99 * of_array <= found.error <= 1.01 * of_element
    assert found.needs_wider


@EACH
def test_the_stable_twin_is_ok(case, library):
    function, inputs = prepared(case.stable, case, library)
    found = ac.accuracy(function)(*inputs)
    assert found.ok, found
    assert (found.culprits, found.needs_wider) == ((), ())
    assert true_errors(function(*inputs), case)[0] <= found.rtol
