"""Holding what `scan` and `compare` read from a file to the arrays that were saved in it."""

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.files import stored

from .command import arraycheck
from .process import run_python

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make a few hundred values take many blocks."""
    monkeypatch.setattr(stored, "BLOCK_BYTES", 200)
    monkeypatch.setattr(stored, "CHUNKED_BLOCK_BYTES", 400)


def weights(*shape, nan_at=None, dtype=np.float32):
    """Return values that differ from each other, so that a misplaced one is seen."""
    x = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    if nan_at is not None:
        x[nan_at] = NAN
    return x


def float4_of(pairs):
    """Unpack bytes as PyTorch's float4_e2m1fn_x2 has them: the low half is the first value."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
    return codes.view(ml_dtypes.float4_e2m1fn)


def assert_holds(path, expected):
    """Assert that a checkpoint has just these arrays, by name, with each element in its place."""
    done = arraycheck("scan", path, "--json")
    rows = {row["name"]: row for row in done.objects}
    stats = {name: ac.stats(x) for name, x in expected.items()}
    assert done.status == (0 if all(s.ok for s in stats.values()) else 1), done.err
    assert sorted(row["name"] for row in done.objects) == sorted(expected)
    for name, wanted in stats.items():
        for field in ("dtype", "shape", "size", "num_nan", "num_inf", "num_zero", "first_bad"):
            found = rows[name][field]
            assert (tuple(found) if isinstance(found, list) else found) == getattr(wanted, field)
        assert rows[name]["norm"] == pytest.approx(wanted.norm, 1e-5), name
    for sides in [(path, expected), (expected, path)]:
        comparison = ac.compare(*sides, rtol=0)
        assert [row.name for row in (*comparison.findings, *comparison.unpaired)] == []


def assert_refused(path, *words, flags=()):
    """Assert that neither command vouches for a checkpoint, and that each says why."""
    for done in (arraycheck("scan", path, *flags), arraycheck("compare", path, path)):
        assert done.status == 2, done.out
        assert all(word in done.err for word in words), done.err


def assert_every_cut_is_refused(path, checkpoint=None, steps=60):
    """Truncate a file at many places, and then put it back."""
    content = path.read_bytes()
    for size in {*np.linspace(0, len(content) - 1, steps, dtype=int), len(content) - 2}:
        path.write_bytes(content[:size])
        done = arraycheck("scan", checkpoint or path)
        assert (done.status, path.name in done.err) == (2, True), (size, done.err)
    path.write_bytes(content)


def scan_in_a_process(path):
    """Return the process, whose standard error names its modules, and its peak megabytes."""
    code = """
        import re, sys
        from arraycheck.cli.main import main
        main(["scan", sys.argv[1]])
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        print(*sys.modules, peak, file=sys.stderr)
    """
    done = run_python(code, path)
    return done, int(done.stderr.split()[-1]) / 1000


def replace_value(path, old, new):
    """Change the bytes of one stored number, as a failing disk would."""
    content = path.read_bytes()
    assert old.tobytes() in content
    path.write_bytes(content.replace(old.tobytes(), old.dtype.type(new).tobytes(), 1))
