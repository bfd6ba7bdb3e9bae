"""Traps that are a few operations long, and the advice that each gets."""

import numpy as np
import pytest

import arraycheck as ac

from support.precision import LIBRARIES, array, assert_blames, namespace


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_row_that_is_all_masked_is_blamed_on_the_mask(library):
    def weights(xp, scores, mask):
        scores = scores + mask  # culprit
        powers = xp.exp(scores - xp.amax(scores, -1)[:, None])
        return powers / powers.sum(-1)[:, None]

    inputs = [[0.5, 1.5, -1]], [[-10000] * 3]
    found = ac.accuracy(weights)(
        namespace(library), *(array(library, x, "float16") for x in inputs)
    )
    assert_blames(found, "absorption")


def tail(x):
    from scipy import special

    return 1 - (1 + special.erf(x)) / 2


def area(x):
    return (x[0] * np.roll(x[1], 1)).sum() - (x[1] * np.roll(x[0], 1)).sum()


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: 1 - np.tanh(x) ** 2, [7, 8], "1 / cosh(x)**2"),
        pytest.param(tail, [3.5, 4], "erfc(x) / 2", marks=pytest.mark.needs("ecosystem")),
        (lambda x: np.prod(1 - x), [2e-8] * 20_000, "exp(sum(log1p(x)))"),
        (area, [[50001, 50007, 50003], [40001, 40002, 40009]], "centre the data"),
    ],
)
def test_the_remedy_fits_the_formula(function, x, words):
    found = ac.accuracy(function)(np.float32(x))
    assert words in found.culprits[0].remedy, found
