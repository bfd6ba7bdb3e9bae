"""Correct functions pass in every dtype with the default tolerances."""

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.testing import check_grad, check_output

from support.functions import CORRECT

LINEAR_ALGEBRA = {"solve", "inverse", "cholesky", "eigenvalues", "singular_values"}
LINEAR_ALGEBRA |= {"log_determinant"}
ALL = ["float64", "float32", "float16", "bfloat16"]
HAS = {"numpy": ALL[:3], "strict": ALL[:2], "cupy": ALL[:3]}
# JAX takes seconds to compile each, so the rest are opt-in.
QUICK = {"jax": {"dot"}, "jax:jit": {"softmax", "solve"}}


def cases(*backends):
    for backend in backends:
        for name in CORRECT:
            needs = "gpu:torch" if backend == "torch:cuda" else backend.partition(":")[0]
            needs = "jax:thorough" if name not in QUICK.get(backend, CORRECT) else needs
            needs = "gpu:cupy" if backend == "cupy" else needs
            yield pytest.param(backend, name, marks=pytest.mark.needs(needs))


def dtypes_that_run(backend, name):
    return ALL[:2] if name in LINEAR_ALGEBRA else HAS.get(backend, ALL)


def test_there_are_enough():
    assert len(CORRECT) >= 30


@pytest.mark.parametrize(
    ("backend", "name"),
    list(cases("numpy", "strict", "jax", "jax:jit", "torch", "torch:cuda", "cupy")),
)
def test_outputs(backend, name):
    case = CORRECT[name]
    report = check_output(case.fn, case.args(), backends=backend)
    assert [row.dtype for row in report.passed] == dtypes_that_run(backend, name)


@pytest.mark.parametrize(("backend", "name"), list(cases("jax", "jax:jit", "torch", "torch:cuda")))
def test_gradients(backend, name):
    case = CORRECT[name]
    report = check_grad(case.fn, case.args(), backends=backend)
    assert [(row.dtype, row.reason) for row in report.passed] == [
        (dtype, "") for dtype in dtypes_that_run(backend, name)
    ]


@pytest.mark.parametrize("name", CORRECT)
def test_expected_values_allow_for_the_rounding_of_the_inputs(name):
    case = CORRECT[name]
    args = case.args(1)
    report = check_output(case.fn, args, expected=case.fn(*args), backends="numpy")
    assert [row.dtype for row in report.passed] == dtypes_that_run("numpy", name)


@pytest.mark.needs("cross")
@pytest.mark.filterwarnings("ignore:torch.asarray")
@pytest.mark.parametrize("name", ["sinc", "kron", "pad", "nan_to_num", "create_diagonal"])
def test_array_api_extra(name):
    import array_api_extra as xpx

    x = np.random.default_rng(0).standard_normal((3, 4))
    args = {"kron": (x, x.T), "pad": (x, 1)}.get(name, (x,))
    backends = ["numpy", "strict", "jax:jit", "torch"]
    assert len(check_output(getattr(xpx, name), args, backends=backends).passed) == 13
    assert len(check_grad(getattr(xpx, name), args, backends="torch").passed) == 4


@pytest.mark.needs("cross")
def test_scipy_as_the_function_and_as_the_reference(torch, jax):
    from scipy import special

    x = np.random.default_rng(0).standard_normal((8, 16))
    ported = {
        "numpy": lambda x: special.log_softmax(x, axis=-1),
        "jax:jit": jax.nn.log_softmax,
        "torch": lambda x: torch.log_softmax(x, -1),
    }
    assert len(check_output(ported, (x,)).passed) == 11
    ported = {"jax:jit": jax.scipy.special.erf, "torch": torch.erf}
    assert len(check_output(ported, (x,), expected=special.erf).passed) == 8


@pytest.mark.parametrize(
    "backend",
    [pytest.param(b, marks=pytest.mark.needs(b.partition(":")[0])) for b in ("jax:jit", "torch")],
)
def test_a_probe_changes_no_value_and_no_gradient(backend):
    x = np.random.default_rng(0).standard_normal((3, 4))
    options = {"backends": backend, "dtypes": ["float32", "bfloat16"], "atol": 0, "rtol": 0}
    assert len(check_output(ac.probe, (x,), expected=lambda x: x, **options).passed) == 2
    assert len(check_grad(ac.probe, (x,), expected=lambda g, x: g, **options).passed) == 2
