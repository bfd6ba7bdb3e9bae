"""Files that are damaged, or are not what they seem."""

import gzip
import io
import json
import pickle
import random
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.files import checkpoints
from arraycheck.files.discovery import FoundFile
from arraycheck.scanning.scan import Request, scan_file

from support.command import arraycheck
from support.process import run_python

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 352824413\n"


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def safetensors(data, **offsets):
    entries = {
        name: {"dtype": "F32", "shape": [(end - start) // 4], "data_offsets": [start, end]}
        for name, (start, end) in offsets.items()
    }
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data


def npy(header):
    return b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


NPY = saved(np.save, np.arange(50.0))
NPZ = saved(np.savez, a=np.arange(50.0))
FLIPPED = NPZ.replace(np.float64(30).tobytes(), np.float64(31).tobytes())
HUGE = npy(b"{'descr': '<f8', 'fortran_order': False, 'shape': (1000000000000,)}")
LONG_HEADER = b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"
BAD = {
    "lfs.safetensors": (LFS, "Git LFS pointer"),
    "lfs.bin": (LFS, "Git LFS pointer"),
    "lfs.h5": (LFS, "Git LFS pointer"),
    "page.bin": (b"<!DOCTYPE html><title>404</title>   ", "a web page"),
    "denied.bin": (b'<?xml version="1.0"?><Error></Error>', "the error that a server sends"),
    "error.bin": (b'{"error": "no such file"}   ', "the error that a server sends"),
    "gzip.bin": (gzip.compress(NPY).ljust(512, b"\0"), "a compressed file"),
    "tar.bin": (tarfile.TarInfo("x.npy").tobuf(), "an archive"),
    "model.bin": (b"tjgg\3\0\0\0", "a GGML model"),
    **{
        f"pickle{protocol}.bin": (pickle.dumps({"w": 1.0}, protocol).ljust(64), "it is a pickle")
        for protocol in (2, 4)
    },
    "empty.bin": (b"", "it is empty"),
    "odd.bin": (b"12345", "no whole number of 4-byte float32"),
    "zeros.npy": (bytes(64), "does not start as a .npy file"),
    "pickle.pt": (pickle.dumps([1.0]), "does not start as a PyTorch file"),
    "cut.safetensors": (safetensors(bytes(7), a=(0, 8)), "truncated"),
    "past.safetensors": (safetensors(bytes(8), a=(0, 2**42)), "truncated"),
    "overlap.safetensors": (safetensors(bytes(8), a=(0, 8), b=(4, 8)), "overlaps"),
    "long.safetensors": ((2**32).to_bytes(8, "little") + b'{"a', "at most 100,000,000 bytes"),
    "cut.npy": (NPY[:-1], "truncated"),
    "huge.npy": (HUGE, "truncated"),
    "long.npy": (LONG_HEADER, "the limit is 131,072"),
    "deep.npy": (npy(b"(" * 50_000), "header is damaged"),
    "signs.npy": (npy(b"-" * 50_000 + b"1"), "header is damaged"),
    "object.npy": (saved(np.save, np.array([{}])), "nothing is ever unpickled"),
    "cut.npz": (NPZ[:-30], "truncated"),
    "flipped.npz": (FLIPPED, "Bad CRC"),
    "huge.npz": (zipped(HUGE), "truncated"),
    "long.npz": (zipped(LONG_HEADER), "the limit is 131,072"),
    "other.npz": (NPZ.replace(b"a.npy", b"a.txt"), "whose a.txt may hold arrays"),
    "text.npz": (zipped(b"words").replace(b"x.npy", b"x.txt"), "no .npy file in it"),
    "followed.npz": (NPZ + NPY, "data after the end of the archive"),
    "long_tail.npz": (NPZ + bytes(100_000), "other data follows it"),
    "twice.npz": (NPZ + NPZ, "several archives lie end to end"),
    "lzma.npz": (zipped(NPY, zipfile.ZIP_LZMA), "not compressed as NumPy does it"),
    "object.npz": (saved(np.savez, a=np.array([{}])), "nothing is ever unpickled"),
    "m.safetensors.index.json": (b'{"weight_map": {"a": "../x"}}', "no file of its directory"),
    "n.safetensors.index.json": (b'{"weight_map": {"a": "x"}}', "none of its shards"),
    "o.safetensors.index.json": (b'{"weight_m', "is damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "good.npy").write_bytes(NPY)
    for arguments in [("scan", tmp_path), ("compare", tmp_path / "good.npy", tmp_path / name)]:
        done = arraycheck(*arguments, "--dtype", "float32")
        assert done.status == 2
        assert cause in done.err


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickled_array_is_not_run(tmp_path):
    array = np.array([Touch(tmp_path / "ran")])
    np.save(tmp_path / "x.npy", array)
    np.savez(tmp_path / "x.npz", bad=array, good=np.ones(2))
    done = arraycheck("scan", tmp_path, "--json")
    assert (done.status, [row["name"] for row in done.objects]) == (2, ["good"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("as_zip", [True, False])
def test_a_pickled_checkpoint_is_not_run(tmp_path, torch, as_zip):
    content = {"w": torch.ones(2), "hook": Touch(tmp_path / "ran")}
    torch.save(content, tmp_path / "x.pt", _use_new_zipfile_serialization=as_zip)
    done = arraycheck("scan", tmp_path)
    assert done.status == 2
    assert "open, and only tensors and plain data are loaded" in done.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_refusals_take_little_memory(tmp_path):
    for name, (content, _) in BAD.items():
        (tmp_path / name).write_bytes(content)
    header = b'{"a":[' + b"[]," * 10_000_000 + b"[]]}"
    (tmp_path / "many.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "line.log").write_bytes(header)
    done = run_python(
        """
        import re, resource, sys
        from arraycheck.cli.main import main
        import arraycheck.cli.report, arraycheck.cli.scan
        size = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20),) * 2)
        print(main(["scan", sys.argv[1]]), main(["report", sys.argv[1] + "/line.log"]))
        """,
        tmp_path,
    )
    assert done.stdout.endswith("2 2\n")
    assert done.stderr.count("arraycheck: error") == len(BAD) + 2
    assert "more items than the limit" in done.stderr
    assert "memory" not in done.stderr.replace(str(tmp_path), "")


def mutations(content, count):
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            new = rng.choice([rng.randbytes(1), bytes(rng.choices(b"0129-,()[]{}'\"<>VfO", k=1))])
            data[at : at + rng.choice([0, 1, 1, 1, 1, 1, 3])] = new
        yield bytes(data)


@pytest.mark.parametrize("kind", ["npy", "structured", "npz", "compressed", "safetensors"])
def test_random_damage_is_refused_or_read_as_the_formats_own_reader_does(
    tmp_path, monkeypatch, kind
):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    content = {
        "npy": saved(np.save, x.T),
        "structured": saved(np.save, x.view([("a", "f4"), ("b", "f4", (3,))])),
        "npz": saved(np.savez, a=x),
        "compressed": saved(np.savez_compressed, a=x),
        "safetensors": safetensors(x.tobytes(), a=(0, 16), b=(16, 48)),
    }[kind]
    path = tmp_path / ("x.safetensors" if kind == "safetensors" else "x")
    causes, read = [], 0
    monkeypatch.setattr(checkpoints, "cause_of", lambda error: causes.append(error) or "?")
    for data in mutations(content, 400):
        path.write_bytes(data)
        scan = scan_file(FoundFile(path), Request())
        assert scan.tensors or scan.omissions
        if scan.omissions:
            continue
        read += 1
        with warnings.catch_warnings(action="ignore"):
            loaded = ac.load(path) if kind == "safetensors" else np.load(io.BytesIO(data))
        whole = ac.stats(dict(loaded) if kind in ("npz", "compressed") else loaded)
        for field in ("size", "num_nan", "num_zero"):
            assert sum(getattr(t.stats, field) for t in scan.tensors) == getattr(whole, field)
        norm = np.hypot.reduce([t.stats.norm for t in scan.tensors])
        assert norm == pytest.approx(whole.norm, 1e-6, 0)
    assert len(causes) > 50
    assert read > 5
    # Only the zip library may fail with an error of its own.
    theirs = ("zipfile", "zlib") if kind in ("npz", "compressed") else ()
    expected = (ValueError, *((OSError, EOFError, NotImplementedError) if theirs else ()))
    assert [
        e for e in causes if not isinstance(e, expected) and type(e).__module__ not in theirs
    ] == []
