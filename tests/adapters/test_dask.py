import math
import os
import signal

import numpy as np
import pytest

import arraycheck as ac

from support import oracle
from support.cluster import local_client

pytestmark = pytest.mark.needs("dask")

X = np.arange(2400.0).reshape(40, 60) % 17
X[31, 2], X[30, 55] = math.nan, -math.inf


@pytest.fixture
def da():
    import dask.array

    return dask.array


@pytest.fixture
def client():
    import dask

    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        local_client() as client,
    ):
        yield client


def test_a_tree_is_one_graph_and_each_chunk_is_computed_once(da):
    import dask

    computed, graphs = [], []
    x = da.from_array(X, chunks=(10, 20)).map_blocks(lambda c: computed.append(1) or c, meta=X)
    with dask.config.set(scheduler=lambda *a, **k: graphs.append(1) or dask.get(*a, **k)):
        s = ac.stats({"x": x, "doubled": x * 2, "plain": X})
    assert (len(graphs), len(computed)) == (1, 12)
    oracle.assert_matches(s.leaves["doubled"], X * 2)


def test_chunks_of_other_kinds(da):
    s = ac.stats(da.ma.masked_invalid(da.from_array(X, chunks=25)))
    assert (s.ok, s.size, s.shape) == (True, 2398, (40, 60))
    assert ac.stats(da.from_array(X, chunks=25).sum()).first_bad == ()
    with pytest.raises(TypeError, match="holds strings"):
        ac.stats(da.from_array(np.array(["a"])))


def test_a_wrongly_declared_dtype_hides_nothing(da):
    lying = da.from_array(X, chunks=25).map_blocks(lambda chunk: chunk, dtype=int)
    assert ac.has_nan(lying)
    oracle.assert_matches(ac.stats(lying), X)


def test_on_a_cluster_only_results_travel(da, client):
    def pid(chunk):
        return np.full_like(chunk, os.getpid())

    x = da.zeros((4000, 4000), chunks=1000).map_blocks(pid, dtype=float)  # 128 MB
    s = ac.stats(x)
    assert {s.min, s.max} <= set(client.run(os.getpid).values())
    assert (s.size, s.kernel, s.device) == (16_000_000, "cpu", "cpu")
    sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    assert sum(sent.values()) < 1e5


def test_unknown_chunk_sizes_on_a_cluster(da, client):
    x = da.from_array(X, chunks=(7, 25))
    rows = X[:, 0] > 4
    rows[:7], rows[30:32] = False, True
    lazy = x[da.from_array(rows, chunks=7)]
    assert math.isnan(lazy.shape[0])
    oracle.assert_matches(ac.stats(lazy), X[rows])
    oracle.assert_matches(ac.stats(x[x != 3]), (x[x != 3]).compute())


def test_a_worker_killed_on_the_way(da, client, tmp_path):
    marker = tmp_path / "killed"

    def die_once(chunk):
        if np.isnan(chunk).any() and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    workers = set(client.run(os.getpid).values())
    s = ac.stats(da.from_array(X, chunks=10).map_blocks(die_once, meta=X))
    assert int(marker.read_text()) in workers
    oracle.assert_matches(s, X)


def test_a_delayed_object_is_no_function():
    import dask

    with pytest.raises(TypeError, match="cannot check 'a'"):
        ac.all_finite({"a": dask.delayed(np.full)(3, math.nan)})


def test_a_wrongly_declared_dtype_is_not_dumped_as_other_values(da, tmp_path):
    lying = da.arange(4, dtype="i4", chunks=2).map_blocks(lambda c: c.astype("f4"), dtype="i4")
    with pytest.raises(ValueError, match="says it is int32 has chunks of float32"):
        ac.dump(lying, tmp_path / "x.npy")


@pytest.mark.needs("ecosystem")
def test_a_series_whose_length_is_not_known(pandas):
    import dask.dataframe

    series = dask.dataframe.from_pandas(pandas.Series([1, math.nan, 3]), npartitions=2)
    assert ac.stats(series).first_bad == (1,)
