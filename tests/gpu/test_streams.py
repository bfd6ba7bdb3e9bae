"""Order, on an emulated GPU and on a real one: the kernel must see what was queued before it."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraycheck as ac

from support import oracle
from support.cuda.arrays import Exported, Interfaced, to_cupy


def ones():
    """Return an array whose kernel and workspace are ready, so that a check starts at once."""
    x = to_cupy(np.ones(1000, np.float32))
    assert ac.stats([x, x]).ok
    return x


@pytest.mark.parametrize("kind", ["null", "ptds", "non_blocking"])
@pytest.mark.parametrize("wrap", [lambda x: x, Interfaced, Exported], ids=["cupy", "cai", "dlpack"])
def test_a_nan_and_an_inf_that_are_still_in_flight(write_late, cupy, kind, wrap):
    x = ones()
    with cupy.cuda.Stream(**{kind: True}):
        write_late(x[7:].data.ptr, math.nan)
        assert ac.has_nan(wrap(x))
        write_late(x[3:].data.ptr, -math.inf)
        s = ac.stats(wrap(x))
    assert (s.num_nan, s.num_neginf, s.first_bad, s.kernel) == (1, 1, (3,), "cuda")


def test_each_array_of_a_tree_is_read_after_the_stream_that_it_names(write_late, cupy):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    arrays = [ones() for _ in streams]
    for number, (x, stream) in enumerate(zip(arrays, streams, strict=True)):
        with stream:
            for place in range(number + 1):  # the later streams take longer
                write_late(x[place:].data.ptr, math.nan)
    tree = [Interfaced(x, stream=s.ptr) for x, s in zip(arrays, streams, strict=True)]
    assert [leaf.num_nan for leaf in ac.stats(tree).leaves.values()] == [1, 2, 3]


def test_an_interface_too_old_to_name_a_stream_means_the_default_one(write_late, cupy):
    x = ones()
    write_late(x.data.ptr, math.inf)
    with cupy.cuda.Stream(non_blocking=True):
        assert ac.has_inf(Interfaced(x, version=2, stream=None))


def test_the_current_stream_is_left_as_it_was(write_late, cupy):
    x, mine, theirs = ones(), cupy.cuda.Stream(), cupy.cuda.Stream()
    mine.use()
    try:
        assert ac.all_finite(Interfaced(x, stream=theirs.ptr))
        assert cupy.cuda.get_current_stream() is mine
    finally:
        cupy.cuda.Stream.null.use()


def test_threads_with_their_own_streams(write_late, cupy):
    together = threading.Barrier(4, timeout=120)

    def work(number):
        values = np.arange(70_000 + number, dtype=np.float32) % (number + 5)
        values[number] = math.nan
        right = oracle.expected(values)
        with cupy.cuda.Stream(non_blocking=True):
            x = to_cupy(values)
            together.wait()
            for _ in range(5):
                oracle.assert_matches(ac.stats(x), values, right=right)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
