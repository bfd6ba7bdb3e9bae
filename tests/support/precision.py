"""What the tests of `accuracy` share: arrays of each library, and marked lines."""

import importlib
import linecache

import ml_dtypes  # noqa: F401 - for the name bfloat16
import numpy as np
import pytest

LIBRARIES = [
    pytest.param(name, marks=pytest.mark.needs(name)) for name in ("numpy", "torch", "jax")
]


def namespace(library):
    return importlib.import_module("jax.numpy" if library == "jax" else library)


def array(library, values, dtype="float32"):
    rounded = np.asarray(values).astype(dtype)
    if library == "torch":
        torch = namespace(library)
        return torch.tensor(rounded.astype(np.float64)).to(getattr(torch, dtype))
    return namespace(library).asarray(rounded)


def on_host(x):
    return np.asarray(x.detach().double() if hasattr(x, "detach") else x).astype(np.float64)


def text_of(culprit):
    return linecache.getline(culprit.filename or "", culprit.lineno or 0).strip()


def assert_blames(found, kind, marker="# culprit"):
    assert not found.ok
    assert not found.skipped
    first = found.culprits[0]
    assert text_of(first).endswith(marker), found
    assert first.reason.startswith(f"{kind}:"), found
    assert first.exact, found
