"""Comparing two trees or checkpoints."""

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.comparing.tensors import differences
from arraycheck.files import stored

from support.command import arraycheck, line, write_log

X = np.random.default_rng(0).standard_normal((30, 40)).astype(np.float32)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_BYTES", 800)
    monkeypatch.setattr(differences, "_BLOCK", 150)


def changed(x, index, value):
    y = x.copy()
    y[index] = value
    return y


@pytest.mark.parametrize(
    "dtype", [">f8", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "c8", "g"]
)
def test_a_cast_is_explained_and_a_swap_is_not(dtype):
    y = X.astype(dtype)
    assert ac.compare({"w": X}, {"w": y}).ok
    low, high = (np.unravel_index(at, X.shape) for at in (X.argmin(), X.argmax()))
    y[low], y[high] = y[high], y[low]  # which no statistic shows
    first = ac.compare({"w": X}, {"w": y}).first
    assert (first.name, first.finding, first.num_mismatched) == ("w", "drift", 2)
    assert first.worst in (low, high)


@pytest.mark.parametrize(
    ("a", "b", "finding", "worst"),
    [
        (X, changed(X, (20, 7), X[20, 7] * 1.0001), "drift", (20, 7)),
        (X, changed(X, (29, 39), np.nan), "non-finite", (29, 39)),
        (changed(X, (1, 1), np.nan), changed(X, (2, 2), np.nan), "non-finite", (1, 1)),
        (changed(X, (1, 1), np.inf), changed(X, (1, 1), -np.inf), "non-finite", (1, 1)),
        (changed(X, (1, 1), -np.inf), changed(X, (1, 1), -np.inf).astype("f8"), None, None),
        (np.float32([-3.4028235e38, 1]), np.float16([-65504, 1]), None, None),
        (np.float32([-3.4e38, -3.4e38, 1]), np.float32([-3.4e38, -3.4e38, 1.5]), "drift", (2,)),
        (X * 1e-9, (X * 1e-9).astype("f2"), "underflow", None),
        (X, 0 * X, "drift", ...),
        (X, X + np.float32(2e-7), None, ...),
        (np.array([2**60, 5]), np.array([2**60 + 1, 5]), "drift", (0,)),
        (np.array([True, False]), np.array([True, True]), "drift", (1,)),
        (np.array([1e308, 1]), np.array([-1e308, 1]), "drift", (0,)),
        (np.array([1 + 1j]), np.array([1.0]), "drift", (0,)),
        (1.0, 2.0, "drift", ()),
        (X[:0], X[:0], None, None),
        (X, X.T, "shape", None),
    ],
    ids=range(17),
)
def test_findings(a, b, finding, worst):
    for x, y in [(a, b), (b, a)]:
        (row,) = ac.compare(x, y).rows
        assert row.finding == finding
        assert worst is ... or row.worst == worst


def test_a_reason_says_what_its_percentage_is_of():
    a, b = np.float32([1024] * 9 + [1]), np.float32([1024.001] * 9 + [5])
    assert ac.compare(a, b).first.reason.endswith("of the typical magnitude, 1024")
    assert "typical" not in ac.compare(a[9:], b[9:]).first.reason


def test_an_overflow_is_named():
    first = ac.compare([1.0, 7e4], np.float16([1, np.inf])).first
    assert first.reason.startswith("float16 overflow: b has 1 Inf, where a reaches 70000")
    assert (first.a.max, first.b.num_inf) == (7e4, 1)


def test_a_missing_tensor_or_a_shared_nan_is_not_ok():
    comparison = ac.compare({"w": X, "old": X}, {"new": X, "w": X})
    assert [(row.name, row.a is None) for row in comparison.unpaired] == [
        ("old", False),
        ("new", True),
    ]
    assert (comparison.first, comparison.ok) == (None, False)
    comparison = ac.compare([np.nan], [np.nan])
    assert (comparison.first, comparison.ok) == (None, False)


def test_a_loss_scale_and_a_tolerance():
    assert ac.compare({"w": X}, {"w": X * 128}, loss_scale=128).ok
    assert ac.compare({"w": X, "grad": X}, {"w": X, "grad": X * 128}, loss_scale=128).ok
    assert ac.compare(X * 1e-9, (X * 1e-9 * 2**28).astype("f2"), loss_scale=2**28).ok
    assert ac.compare(X, X * 1.01, rtol=0.02).ok
    assert not ac.compare(X, np.nextafter(X, 9), rtol=0).ok


def test_checkpoints_in_other_formats_shards_and_layouts(tmp_path):
    ac.dump({"a": X}, tmp_path / "old" / "model-1-of-2.safetensors")
    ac.dump({"b": X, "c": X}, tmp_path / "old" / "model-2-of-2.safetensors")
    wrong = changed(X, (17, 3), 9)
    np.savez_compressed(tmp_path / "new.npz", c=np.asfortranarray(wrong), b=X.astype(">f2"), a=X)
    for paths in [("old", "new.npz"), ("new.npz", "old")]:
        done = arraycheck("compare", *(tmp_path / path for path in paths), "--json")
        assert (done.status, len(done.objects)) == (1, 3)
        assert [(r["name"], r["worst"]) for r in done.objects if r["finding"]] == [("c", [17, 3])]
    assert ac.compare(tmp_path / "new.npz", {"a": X, "b": X, "c": wrong}).ok

    (tmp_path / "old" / "model-1-of-2.safetensors").unlink()
    assert arraycheck("compare", tmp_path / "old", tmp_path / "new.npz").status == 2
    with pytest.raises(ValueError, match="shard of the checkpoint is missing"):
        ac.compare(tmp_path / "old", tmp_path / "new.npz")


def test_a_checkpoint_of_more_files_than_are_kept_open(tmp_path):
    for run in "ab":
        for number in range(40):
            ac.dump(
                np.array([number + (run == "b" and number == 3)]), tmp_path / run / f"{number}.npy"
            )
    comparison = ac.compare(tmp_path / "a", tmp_path / "b")
    assert (len(comparison.rows), [row.name for row in comparison.findings]) == (40, ["3"])


def test_directories_pair_by_file_and_tensor(tmp_path):
    for run, moment in [("a", X), ("b", 2 * X)]:
        ac.dump({"w": X}, tmp_path / run / "model.safetensors")
        ac.dump({"w": moment}, tmp_path / run / "optimizer.safetensors")
        ac.dump(X, tmp_path / run / "logits.npy")
    rows = ac.compare(tmp_path / "a", tmp_path / "b").rows
    assert {r.name: r.finding for r in rows} == {
        "logits": None,
        "model:w": None,
        "optimizer:w": "drift",
    }
    (tmp_path / "b" / "optimizer.safetensors").unlink()
    (tmp_path / "b" / "logits.npy").unlink()
    assert [r.name for r in ac.compare(tmp_path / "a", tmp_path / "b").unpaired] == [
        "logits",
        "optimizer:w",
    ]


@pytest.mark.parametrize(
    ("a", "b", "error", "cause"),
    [
        ({"w": X}, {"module.w": X}, ValueError, "nothing was compared"),
        ({"w": X}, {}, ValueError, "b is empty"),
        ({"w": X}, {"w": object()}, TypeError, "cannot compare 'b.w'"),
        (X, np.ma.masked_less(X, 0), TypeError, "masked elements; pass x.filled"),
        (X, None, TypeError, "holds no numbers"),
    ],
)
def test_bad_input(a, b, error, cause):
    with pytest.raises(error, match=cause):
        ac.compare(a, b)


@pytest.fixture
def runs(tmp_path):
    """Two folders of a model and an optimizer, which differ in the model's `bias`."""
    for side, bias in (("a", 1.0), ("b", np.nan)):
        ac.dump({"w": X, "bias": np.float32([bias])}, tmp_path / side / "model.safetensors")
        ac.dump({"mean": X}, tmp_path / side / "optimizer.safetensors")
    return tmp_path / "a", tmp_path / "b"


@pytest.mark.parametrize("pattern", ["bias", "b*", "model:bias", "model.safetensors"])
def test_what_is_excluded_is_counted_and_not_compared(runs, pattern):
    assert arraycheck("compare", *runs).status == 1
    done = arraycheck("compare", *runs, "--exclude", "nothing", "--exclude", pattern)
    assert done.status == 0
    assert "1 left out by the patterns" in done.out or f"{pattern}: excluded" in done.err
    assert ac.compare(*runs, exclude=pattern).ok
    assert not ac.compare(*runs, exclude=[f"{pattern}s_"]).ok


def test_what_cannot_be_read_can_be_excluded(runs, tmp_path):
    (unread := runs[0] / "x.mat").write_bytes(b"\0")
    np.savez(runs[0] / "more.npz", untyped=np.zeros(2, "V2"))
    done = arraycheck("compare", *runs, "--exclude", "bias")
    assert (done.status, "--exclude" in done.err) == (2, True)
    assert ac.compare(*runs, exclude=["bias", "*.mat", "untyped"]).ok
    flags = ["--exclude", unread, "--exclude", "untyped"]  # a path, as the error printed it
    assert arraycheck("compare", *runs, *flags).status == 1
    assert arraycheck("scan", runs[0], *flags).status == 0
    assert arraycheck("scan", runs[0], "--exclude", f"*{tmp_path.name}*").status == 2


def test_excluding_from_trees():
    a, b = {"w": X, "grad": X, "x": np.ma.masked_all(2)}, {"w": X, "grad": X, "more": X}
    result = ac.compare(a, b, loss_scale=8, exclude=["grad", "x", "more"])
    assert (result.ok, [row.name for row in result.rows]) == (True, ["w"])
    with pytest.raises(TypeError, match="exclude must be"):
        ac.compare(a, b, exclude=[1])


@pytest.mark.parametrize("pattern", ["*", "[bmw]*[nsw]", "*.safetensors"])
def test_excluding_everything_is_an_error(runs, pattern):
    done = arraycheck("compare", *runs, "--exclude", pattern)
    assert (done.status, "the patterns leave no" in done.err) == (2, True)


def test_the_records_of_logs_cannot_be_excluded(tmp_path):
    log = write_log(tmp_path / "log", [line(name="w")])
    done = arraycheck("compare", log, log, "--exclude", "w")
    assert (done.status, "these are logs" in done.err) == (2, True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("transposed", "ab")
def test_a_transposed_tensor_is_not_held_whole(tmp_path, monkeypatch, save, transposed):
    sizes, fetcher = [], stored._fetcher

    def recording(*arguments):
        fetch = fetcher(*arguments)
        return lambda index: (sizes.append((block := fetch(index)).nbytes), block)[1]

    monkeypatch.setattr(stored, "_fetcher", recording)
    monkeypatch.setattr(differences, "_TRANSPOSED_BYTES", 2000)
    arrays = {"a": X, "b": changed(X, (29, 17), np.nan)}
    arrays[transposed] = np.asfortranarray(arrays[transposed])
    np.savez(tmp_path / "a.npz", w=arrays["a"])
    save(tmp_path / "b.npz", w=arrays["b"])
    row = ac.compare(tmp_path / "a.npz", tmp_path / "b.npz").first
    assert (row.worst, row.b.first_bad, row.num_mismatched) == ((29, 17), (29, 17), 1)
    assert (row.a.size, max(sizes) <= 2000) == (X.size, True)
