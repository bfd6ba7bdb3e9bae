"""Status 0 means that everything which may hold arrays was read, and its checksum was right."""

import gzip
import io
import json
import pickle
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.files.checksums import Checksummed
from arraycheck.files.ranges import memory_reader

from support.checkpoints import (
    assert_holds,
    assert_refused,
    float4_of,
    replace_value,
    small_blocks,  # noqa: F401
    weights,
)
from support.command import arraycheck

BINARY = weights(20_000).tobytes()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    ac.dump({"w": np.ones(3)}, tmp_path / "model.safetensors")
    return tmp_path


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


SUSPECT = {
    "unknown": (BINARY, "80,000 bytes of binary data"),
    "weights.txt": (BINARY, "80,000 bytes of binary data"),
    "bfloat16 ones": (b"\x80\x3f" * 9999, "binary data"),
    "small.dat": (BINARY[:40], "40 bytes of binary data"),
    "model.tflite": (BINARY[:40], "a TensorFlow file"),
    "variables.data-00000-of-00001": (BINARY[:40], "a TensorFlow file"),
    "params.pkl": (pickle.dumps({"w": np.ones(2)}), "a pickle"),
    "model.tar.gz": (gzip.compress(BINARY[:40]), "a compressed file"),
    "bundle.zip": (zipped("model.pt", b"PK"), "whose model.pt may hold arrays"),
    "bundle": (zipped("weights", BINARY), "whose weights may hold arrays"),
    "model.onnx_data": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ".backup/x.npy": (b"\x93NUMPY", "a hidden directory that may hold arrays"),
}
HARMLESS = {
    "config.json": b"{}",
    "class.weights.json": b"[0.5, 2]",
    "tokenizer.json": json.dumps(dict.fromkeys(range(9999), "語"), ensure_ascii=False).encode(),
    "LICENSE": "語".encode() * 9999,
    "README.md": "é".encode("latin-1") * 99_999,
    "NOTES": "words".encode("utf-16") * 9999,
    "train": b"\x1b[32mstep 1\x1b[0m\r\b" * 9999,
    "tokenizer.model": BINARY,
    "m.model": b"\n\x0e\n\x05<unk>\x15" + BINARY,
    "vocab.txt.gz": gzip.compress(b"words"),
    "loss.png": b"\x89PNG" + BINARY,
    "events.out.tfevents.1.host": BINARY,
    "source.zip": zipped("train.py", b"pass"),
    ".DS_Store": BINARY,
    "flag": b"\0\1",
    "empty": b"",
    ".cache/model.safetensors.lock": b"",
}


@pytest.mark.parametrize("name", SUSPECT)
def test_a_file_that_may_hold_arrays_counts_unless_it_is_excluded(folder, name):
    content, cause = SUSPECT[name]
    put(folder / name, content)
    listed = name.partition("/")[0]
    assert_refused(folder, f"{listed}: ", cause)
    assert arraycheck("scan", folder, "--include", "w").status == 2
    done = arraycheck("scan", folder, "--exclude", listed)
    assert (done.status, f"{listed}: excluded" in done.out) == (0, True)


def test_configs_tokenizers_and_pictures_do_not_count(folder):
    for name, content in HARMLESS.items():
        put(folder / name, content)
    done = arraycheck("scan", folder)
    assert (done.status, done.err, done.out.count("passed over")) == (0, "", len(HARMLESS))
    assert arraycheck("compare", folder, folder).status == 0


@pytest.mark.needs("ecosystem")
@pytest.mark.parametrize("suffix", [True, False], ids=["by name", "by content"])
def test_matlab_netcdf_parquet_and_arrow_files_count(folder, suffix):
    import pandas as pd
    import scipy.io

    def save_netcdf(path):
        with scipy.io.netcdf_file(path, "w") as file:
            file.createDimension("n", 2)
            file.createVariable("x", "f4", ("n",))[:] = 1

    frame = pd.DataFrame({"x": [1.0]})
    for name, kind, save in [
        ("x.mat", "MATLAB", lambda path: scipy.io.savemat(path, {"x": 1.0}, appendmat=False)),
        ("x.nc", "NetCDF", save_netcdf),
        ("x.parquet", "Parquet", frame.to_parquet),
        ("x.feather", "Arrow", frame.to_feather),
    ]:
        save(path := folder / (name if suffix else "x"))
        assert_refused(folder, f"{kind} file, a format that is not read")
        assert_refused(path, f"{kind} file", flags=["--dtype", "uint8"])
        path.unlink()


def test_other_entries_of_an_npz_file_count_as_files_do(tmp_path):
    np.savez(path := tmp_path / "x.npz", w=np.ones(2))
    for name, content, status in [("notes.txt", b"words", 0), ("more", BINARY, 2)]:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(name, content)
            archive.comment = b"a comment is part of the archive"
        assert arraycheck("scan", path).status == status


def test_the_checksum_of_a_large_archive_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr("arraycheck.files.stored.BLOCK_BYTES", 1 << 20)
    x = np.zeros(70 << 18, np.float32)
    x[-99] = 1234.5
    np.savez(path := tmp_path / "x.npz", x=x)
    assert arraycheck("scan", path).status == 0
    replace_value(path, x[-99], 1)
    assert_refused(path, "Bad CRC-32")
    path.unlink()


@pytest.mark.parametrize("seed", range(20))
def test_a_checksum_is_that_of_zlib_whatever_was_read_before(seed):
    rng = np.random.default_rng(seed)
    data = rng.bytes(rng.integers(1, 100_000))
    cuts = np.sort(rng.integers(0, len(data), 30)).tolist()
    ranges = [(start, rng.choice(cuts[n : n + 3]) - start) for n, start in enumerate(cuts)]

    def verify(expected):
        checked = Checksummed(memory_reader(data), len(data), expected, "x")
        for start, size in rng.permutation(ranges).tolist():  # with gaps and overlaps
            assert checked.read_at(start, size).tobytes() == data[start : start + size]
        checked.verify()

    verify(zlib.crc32(data))
    with pytest.raises(ValueError, match="Bad CRC-32"):
        verify(zlib.crc32(data) ^ 1)


def test_a_checksum_costs_no_second_pass():
    data, sizes = bytes(range(200)), []

    def read_at(offset, size):
        sizes.append(size)
        return memory_reader(data)(offset, size)

    checked = Checksummed(read_at, len(data), zlib.crc32(data), "x")
    for start in (150, 10, 60):
        checked.read_at(start, 50)
    checked.verify()
    assert sum(sizes) == len(data)


@pytest.mark.parametrize(
    ("code", "name"),
    [("F4", "float4_e2m1fn"), ("F6_E2M3", "float6_e2m3fn"), ("F6_E3M2", "float6_e3m2fn")],
)
def test_the_packed_types_of_safetensors(tmp_path, code, name):
    dtype, bits = getattr(ml_dtypes, name), int(name[5])
    codes = np.random.default_rng(0).integers(0, 2**bits, (20, 3, 7), np.uint8)
    number = sum(int(value) << (bits * place) for place, value in enumerate(codes.flat))
    data = number.to_bytes(codes.size * bits // 8, "little")
    entry = {"dtype": code, "shape": codes.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    path = put(tmp_path / "x.safetensors", len(header).to_bytes(8, "little") + header + data)
    assert_holds(path, {"w": codes.view(dtype)})
    np.testing.assert_array_equal(ac.load(path)["w"].view(np.uint8), codes)


@pytest.mark.needs("torch")
def test_float4_as_the_safetensors_library_writes_it(tmp_path, torch):
    from safetensors.torch import save_file

    pairs = torch.arange(256).byte().reshape(16, 16)
    for last in (127, 255):  # the second is NaN
        scale = torch.tensor([3, last]).byte().view(torch.float8_e8m0fnu)
        tensors = {"w": pairs.view(torch.float4_e2m1fn_x2), "scale": scale}
        save_file(tensors, tmp_path / "x.safetensors")
        assert_holds(tmp_path / "x.safetensors", tensors | {"w": float4_of(pairs.numpy())})
