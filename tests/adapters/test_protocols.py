"""Libraries that arraycheck has never heard of."""

import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support import cases, oracle
from support.process import run_python

X = np.array([[1, 0, 3], [4, np.nan, -np.inf]], np.float32)


class Wrapper:
    def __init__(self, data):
        self.data = data


class Convertible(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.data


class Exporter(Wrapper):
    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


@pytest.mark.parametrize("wrapper", [Convertible, Exporter, OldExporter])
@pytest.mark.parametrize("x", [X, X.T, X[::-1, 1:], X[:0], X[1, 1, ...], X > 1, X.astype("c16")])
def test_either_protocol_is_enough(wrapper, x):
    references = sys.getrefcount(x)
    s = ac.stats(wrapper(x))
    assert sys.getrefcount(x) == references
    oracle.assert_matches(s, x)
    assert s.kernel == "cpu"


def test_floats_that_convert_to_integers_are_refused():
    disguised = Convertible(X.astype(ml_dtypes.bfloat16).view(np.uint16))
    disguised.dtype = "bfloat16"
    with pytest.raises(TypeError, match="converts to uint16, which would hide any NaN"):
        ac.check(disguised)


def test_a_failed_export_is_an_error_unless_there_is_another_way():
    class Both(Exporter, Convertible):
        pass

    swapped = X.astype(">f4")
    with pytest.raises(TypeError, match=r"DLPack export failed: .*byte order"):
        ac.stats(Exporter(swapped))
    oracle.assert_matches(ac.stats(Both(swapped)), X)


def test_device_memory_is_never_read_as_host_memory():
    class OnVulkan(Exporter, Convertible):
        def __dlpack_device__(self):
            return 7, 0

    with pytest.raises(TypeError, match="is on a device"):
        ac.stats(OnVulkan(X))


PLUGIN = """
import arraycheck, numpy as np

class Grid:
    def __init__(self, cells):
        self.cells, self.shape, self.pending = cells, cells.shape, True

class GridAdapter(arraycheck.Adapter):
    name = "grid"
    def handles(self, cls):
        return issubclass(cls, Grid)
    def dtype(self, x):
        return "bfloat16"
    def device(self, x):
        return "cpu"
    def synchronize(self, x):
        x.cells[1] = 0x7FC0  # the NaN that was still on its way
    def host_view(self, x):
        return x.cells
"""


def test_an_adapter_plugs_in_through_the_entry_point(tmp_path):
    (tmp_path / "grid.py").write_text(PLUGIN)
    metadata = tmp_path / "grid-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: grid\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[arraycheck.adapters]\ngrid = grid:GridAdapter\nbroken = absent:Adapter\n"
    )
    done = run_python(
        """
        import arraycheck as ac, grid, numpy as np
        s = ac.stats({"g": grid.Grid(np.array([0x3F80, 0], np.uint16))}).leaves["g"]
        print(s.backend, s.kernel, s)
        """,
        PYTHONPATH=tmp_path,
    )
    assert done.stdout.startswith(
        "grid cpu g: bfloat16[2] cpu | 1 NaN, first at [1] | finite 1 to 1"
    )
    assert "cannot use the adapter broken = absent:Adapter" in done.stderr


@pytest.mark.needs("paddle")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e5m2", "complex64"])
def test_paddle(dtype):
    import paddle

    tensor = paddle.to_tensor(X[:, :2]).astype(dtype)
    tensor.stop_gradient = False
    s = ac.stats(tensor)
    oracle.assert_matches(s, X[:, :2].astype(cases.BY_NAME[dtype]))
    assert (s.backend, s.kernel, tensor.stop_gradient) == ("paddle", "cpu", False)


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
def test_tensorflow(dtype):
    import tensorflow as tf

    x = X.astype(cases.BY_NAME[dtype])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for tensor in (tf.constant(x), tf.Variable(x)):
            oracle.assert_matches(ac.stats(tensor), x)
            assert ac.stats(tensor).backend == "tensorflow"
        with pytest.raises(TypeError, match="cannot check"):
            ac.stats(tf.constant(["text"]))
