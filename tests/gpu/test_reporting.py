"""Logs and dumps of arrays on a GPU."""

import math

import numpy as np
import pytest

import arraycheck as ac

from support import routes
from support.cuda import arrays

X = np.array([[1e-40, 3], [-0.0, 2]], np.float32)


def assert_logged_and_dumped(array, right, folder):
    ac.configure(output_dir=folder, dump_dir=folder)
    with pytest.raises(ac.NonFiniteError, match="device=gpu:0"):
        ac.check(array)
    (record,) = ac.read_log(folder / "worker_gpu.0")
    assert (record.kernel, record.num_nan, record.num_subnormal) == ("cuda", 1, 1)
    assert ac.load(record.dump).tobytes() == right.tobytes()


@pytest.mark.parametrize("held", [lambda x: x, arrays.Interfaced, arrays.Exported])
def test_a_nan_still_in_flight_is_logged_under_its_device_and_dumped(
    cupy, write_late, held, tmp_path
):
    with cupy.cuda.Stream(non_blocking=True):
        x = arrays.to_cupy(X)
        write_late(x.data.ptr + 4, math.nan)
        assert_logged_and_dumped(held(x), np.where(X == 3, np.float32(math.nan), X), tmp_path)


@pytest.mark.parametrize(
    "route",
    [
        pytest.param(r, id=r.name, marks=pytest.mark.needs(r.needs))
        for r in routes.ALL
        if r.needs.startswith("gpu:") and r.kernel == "cuda"
    ],
    indirect=True,
)
def test_a_view_of_each_library_is_logged_and_dumped(route, tmp_path):
    x = np.where(X == 3, np.float32(math.nan), X).T
    assert_logged_and_dumped(route.put(x), x, tmp_path)


@pytest.mark.needs("gpu:jax")
def test_a_compiled_check_is_logged_under_the_gpu(jax, tmp_path):
    ac.configure(level="report", output_dir=tmp_path, dump_dir=tmp_path)
    jax.jit(lambda x: ac.probe(x / x))(X)
    ac.flush()
    (record,) = ac.read_log(tmp_path / "worker_gpu.0")
    assert np.isnan(ac.load(record.dump)).sum() == record.num_nan > 0
