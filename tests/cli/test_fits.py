"""`fits`, held to real casts."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support import cases

TARGETS = [
    "float16",
    "bfloat16",
    *(n for n in cases.ML_TYPES if n.startswith("float8") and n[-3:] != "fnu"),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the real casts overflow


def really_cast(x, name):
    """Return the overflows, underflows and subnormals of a cast of float32 or float64 values."""
    x = x[np.isfinite(x)]
    dtype = cases.BY_NAME[name]
    y = x.astype(dtype).astype(np.float64)
    subnormal = (y != 0) & (np.abs(y) < float(ml_dtypes.finfo(dtype).smallest_normal))
    return (~np.isfinite(y)).sum(), ((y == 0) & (x != 0)).sum(), subnormal.sum()


def counts(fit):
    return fit.num_overflow, fit.num_underflow, fit.num_subnormal


def edges(name):
    """Return float32 values at and around every place where the rounding changes."""
    values = np.unique(np.abs(cases.every_pattern(cases.BY_NAME[name]).astype(np.float64)))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    around = [values.astype(np.float32), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    return np.concatenate([*around, -ties, np.float32([np.nan, -0.0])])


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("scale", [1, 2**-5, 8])
def test_every_rounding_edge(name, scale):
    x = edges(name).astype(np.float64) / scale
    fit = ac.fits(x, name, scale=scale)
    assert counts(fit) == really_cast(edges(name), name)
    assert min(counts(fit)) > 0
    assert fit.num_nonfinite == (~np.isfinite(x)).sum()
    assert counts(ac.fits(edges(name), name)) == counts(fit)


@pytest.mark.parametrize("source", cases.NARROW, ids=str)
def test_every_value_of_a_narrow_source(source):
    x = cases.every_pattern(source)
    wide = x.astype(np.float32)
    for name, scale in [("float8_e4m3fn", 1), ("float8_e5m2", 2**-14), ("float8_e3m4", 3)]:
        fit = ac.fits(x, name, scale=scale)
        scaled = np.clip(wide.astype(np.float64) * scale, -1e30, 1e30)
        assert counts(fit) == really_cast(scaled[np.isfinite(wide)], name)
        assert fit.num_nonfinite == (~np.isfinite(wide)).sum()


@pytest.mark.parametrize("dtype", ["float64", ">f4", "longdouble", "complex64", ">c16"])
def test_other_sources_and_layouts(dtype):
    parts = edges("float16")[1:-2].astype(np.float64)
    x = parts.view(np.complex128) if "c" in dtype else parts
    assert counts(ac.fits(x.astype(dtype)[::-1], "float16")) == really_cast(parts, "float16")


def test_a_scale_that_is_no_power_of_two_is_rounded_once():
    assert ac.fits([65520 / 3, np.nextafter(65520 / 3, 0)], "float16", scale=3).num_overflow == 1
    assert counts(ac.fits([1e308, 5e-324], "float16", scale=1e300)) == (1, 1, 0)
    assert counts(ac.fits(np.array([-(2**63), 65519, 0]), "float16")) == (1, 0, 0)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_best_scale_against_trying_them_all(name):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = rng.lognormal(rng.uniform(-25, 25), rng.uniform(0, 5), 50).astype(np.float32)
        losses = {k: really_cast(x.astype(np.float64) * 2.0**k, name) for k in range(-80, 80)}
        lossless = [k for k, lost in losses.items() if not any(lost)]
        best = min(lossless, key=abs) if lossless else max(k for k in losses if not losses[k][0])
        assert ac.fits(x, name).best_scale == ac.fits(x, name, scale=8).best_scale == 2.0**best


def test_trees_and_what_has_no_values():
    tree = {"big": np.float32([1e6, 1]), "small": [1e-9, 0.0], "label": "text", "none": np.ones(0)}
    fit = ac.fits(tree, np.float16)
    assert (counts(fit), fit.best_scale, fit.dtype) == ((1, 1, 0), 2**-4, "float16")
    assert {k: leaf.ok for k, leaf in fit.leaves.items()} == {
        "big": False,
        "small": False,
        "none": True,
    }
    assert (fit.leaves["small"].best_scale, fit.leaves["none"].best_scale) == (2**16, 1)
    assert pickle.loads(pickle.dumps(fit)) == fit
    assert not ac.fits([np.nan], "float16").ok
    assert ac.fits(np.ma.masked_array([1e9, 1.0], [True, False]), "float16").ok


@pytest.mark.parametrize(
    ("x", "dtype", "scale", "error", "cause"),
    [
        ([1.0], "int8", 1, ValueError, "dtype must be one of .*float16"),
        ([1.0], "float16", 0, ValueError, "scale must be positive"),
        ([1.0], "float16", np.nan, ValueError, "scale must be positive"),
        ([1.0], "float16", "2", TypeError, "scale must be a number"),
        ({"a": object()}, "float16", 1, TypeError, "cannot check 'a'"),
        ({}, "float16", 1, ValueError, "holds no arrays"),
    ],
)
def test_bad_input(x, dtype, scale, error, cause):
    with pytest.raises(error, match=cause):
        ac.fits(x, dtype, scale=scale)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_pytorchs_casts(torch, name):
    x = torch.tensor(edges(name), requires_grad=True)
    y = x.detach()[x.isfinite()].to(getattr(torch, name)).double()
    fit = ac.fits(x, getattr(torch, name))
    assert fit.num_underflow == (y == 0).sum() - (x == 0).sum()
    assert (
        fit.num_subnormal == ((y != 0) & (y.abs() < torch.finfo(getattr(torch, name)).tiny)).sum()
    )
    assert fit.num_overflow == really_cast(edges(name), name)[0]  # PyTorch may saturate


@pytest.mark.needs("jax")
def test_jax_arrays(jax):
    x = edges("float8_e4m3fn")
    there = jax.numpy.asarray(x)
    assert counts(ac.fits(there, jax.numpy.float8_e4m3fn)) == really_cast(x, "float8_e4m3fn")
    first = ac.compare(
        {"x": x[:9], "y": x[:9]}, {"x": there[:9], "y": there[:9].at[4].add(1)}
    ).first
    assert (first.name, first.worst) == ("y", (4,))


@pytest.mark.needs("ecosystem")
def test_a_sparse_array_is_not_densified():
    import scipy.sparse

    x = scipy.sparse.coo_array(([4e4, 4e4, 1.0], ([5, 5, 6], [7, 7, 8])), shape=(10**9, 10**9))
    assert counts(ac.fits(x, "float16")) == (1, 0, 0)
