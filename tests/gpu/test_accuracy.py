"""`accuracy` on GPUs. The emulator runs no kernel of CuPy's, so it shows only the views."""

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.precision.recorder import Recorder

from support.cuda.arrays import to_cupy
from support.precision import assert_blames


@pytest.mark.needs("cuda")
def test_a_view_of_cupy_s_is_rebuilt_from_its_buffer(emulator, cupy):
    x = to_cupy(np.arange(24, dtype=np.float32).reshape(4, 6))[1:, ::2].T
    view = Recorder().view_of(x)
    rebuilt = view.buffer.widener.strided(view.buffer.initial, view.layout)
    assert (rebuilt.data.ptr, rebuilt.shape, rebuilt.strides) == (x.data.ptr, x.shape, x.strides)


@pytest.mark.parametrize(
    "library",
    [
        pytest.param(name, marks=pytest.mark.needs(f"gpu:{name}"))
        for name in ("cupy", "torch", "jax")
    ],
)
def test_a_cancellation_on_the_device(library):
    xp = pytest.importorskip("jax.numpy" if library == "jax" else library)

    def gain(x):
        return ((xp.exp(x) - 1) / x)[1:].sum()  # culprit

    x = xp.asarray(
        np.full(8, 1e-6, np.float32), **({"device": "cuda"} if library == "torch" else {})
    )
    assert_blames(ac.accuracy(gain)(x), "cancellation")
    assert ac.accuracy(gain)(x * 1e6).ok
