"""`scan` and `compare` through other libraries: PyTorch, HDF5, Zarr, and a Dask cluster."""

import json
import re
import sys
import tomllib
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.files import stored

from support.cluster import local_client
from support.command import arraycheck, scanned

NAN = float("nan")


@pytest.fixture
def poisoned(monkeypatch):
    monkeypatch.setattr(stored, "CHUNKED_BLOCK_BYTES", 400)
    x = np.arange(600, dtype=np.float32).reshape(20, 30)
    x[7, 29] = x[8, 0] = NAN
    return x


def assert_poisoned(row):
    assert (row["shape"], row["size"], row["num_nan"]) == ([20, 30], 600, 2)
    assert (row["first_bad"], row["min"], row["num_zero"]) == ([7, 29], 0, 1)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("as_zip", [True, False])
def test_pytorch_checkpoints(tmp_path, torch, poisoned, as_zip):
    x = torch.tensor(poisoned)
    content = {
        "model": {"w": x.bfloat16(), "view": x.T.contiguous().T, "sparse": (x * 1000).to_sparse()},
        "eps": 1e-8,
        "kind": torch.float16,
    }
    torch.save(content, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)
    status, rows = scanned(tmp_path, "--dtype", "uint8", "--fits", "float16")
    assert (status, list(rows)) == (1, ["model.w", "model.view", "model.sparse", "eps"])
    for name in ("w", "view", "sparse"):
        assert_poisoned(rows[f"model.{name}"])
    assert (rows["model.w"]["dtype"], rows["eps"]["fit"]) == ("bfloat16", None)
    assert rows["model.sparse"]["fit"]["num_overflow"] == (x * 1000).half().isinf().sum()


@pytest.mark.needs("torch")
def test_pytorch_checkpoints_that_cannot_be_checked(tmp_path, torch):
    torch.save({"w": torch.ones(99), "meta": torch.ones(2, device="meta")}, tmp_path / "x.pt")
    done = arraycheck("scan", tmp_path / "x.pt")
    assert (done.status, "meta tensor" in done.err) == (2, True)
    (tmp_path / "cut.pt").write_bytes((tmp_path / "x.pt").read_bytes()[:-99])
    assert "truncated" in arraycheck("scan", tmp_path / "cut.pt").err


@pytest.mark.needs("torch")
def test_a_module_against_its_checkpoints(tmp_path, torch):
    from safetensors.torch import save_file

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    torch.save({**model.state_dict(), "rng": 2**100}, tmp_path / "x.pt")
    save_file(model.half().state_dict(), tmp_path / "x.safetensors")
    assert arraycheck("compare", tmp_path / "x.pt", tmp_path / "x.safetensors").status == 0
    with torch.no_grad():
        model[0].weight[2, 5] += 1
    first = ac.compare(tmp_path / "x.pt", model).first
    assert (first.name, first.finding, first.worst) == ("0.weight", "drift", (2, 5))


@pytest.mark.needs("ecosystem")
def test_hdf5(tmp_path, poisoned):
    import h5py

    with h5py.File(tmp_path / "weights.dat", "w", userblock_size=512) as file:
        file["plain"] = poisoned.astype(">f8")
        file.create_dataset("group/packed", data=poisoned, chunks=(6, 7), compression="gzip")
        file["table"] = poisoned.view([("x", "f4")])
        file["brain"] = poisoned.astype(ml_dtypes.bfloat16).view("V2")
        file["scalar"], file["empty"], file["words"] = np.inf, np.ones((0, 2)), ["a"]
        file["alias"] = h5py.SoftLink("/plain")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
    done = arraycheck("scan", tmp_path, "--dtype", "bfloat16")
    assert (done.status, "'outside': it is a link to the file other.h5" in done.err) == (2, True)
    done = arraycheck("scan", tmp_path, "--json", "--dtype", "bfloat16", "--exclude", "outside")
    rows = {row["name"]: row for row in done.objects}
    for name in ("plain", "group/packed", "table.x", "brain"):
        assert_poisoned(rows.pop(name))
    assert {name: row["num_inf"] for name, row in rows.items()} == {"scalar": 1, "empty": 0}
    assert (done.status, re.findall("passed over.*'(.*)'", done.err)) == (1, ["words"])
    assert "--dtype bfloat16" in arraycheck("scan", tmp_path).err

    np.savez(tmp_path / "x.npz", **{"group/packed": poisoned.T.copy().T})
    done = arraycheck("compare", tmp_path / "weights.dat", tmp_path / "x.npz", "--json")
    assert [row["difference"] for row in done.objects if row["b"]] == [0]

    (tmp_path / "cut.h5").write_bytes((tmp_path / "weights.dat").read_bytes()[:3000])
    done = arraycheck("scan", tmp_path / "cut.h5")
    assert (done.status, "truncated" in done.err) == (2, True)


@pytest.mark.needs("ecosystem")
@pytest.mark.parametrize("layout", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [0, 512, 65536])
def test_hdf5_is_read_to_its_end_and_no_further(tmp_path, poisoned, layout, user_block):
    import h5py

    path = tmp_path / "weights"
    with h5py.File(path, "w", libver=layout, userblock_size=user_block) as file:
        file["w"] = poisoned
        file.create_dataset("unwritten", (3,), "f4", fillvalue=2)
        file.create_dataset("summed", data=np.full(9, 1234.5), fletcher32=True)
    status, rows = scanned(tmp_path)
    assert (status, rows["unwritten"]["min"]) == (1, 2)
    assert_poisoned(rows["w"])
    content = path.read_bytes()
    path.write_bytes(content + b"more")
    done = arraycheck("scan", tmp_path)
    assert (done.status, "4 bytes after the end" in done.err) == (2, True)
    path.write_bytes(content.replace(np.float64(1234.5).tobytes(), np.float64(1).tobytes(), 1))
    done = arraycheck("scan", tmp_path)
    assert (done.status, "tensor 'summed'" in done.err) == (2, True)


@pytest.mark.needs("ecosystem")
def test_compare_decodes_a_large_chunk_once(tmp_path, poisoned, monkeypatch):
    import h5py

    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("w", data=poisoned, chunks=(20, 15), compression="gzip")
    np.savez(tmp_path / "x.npz", w=poisoned)
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *x: reads.append(x) or read(*x))
    assert ac.compare(tmp_path / "x.npz", tmp_path / "x.h5").first is None
    assert len(reads) == 2


@pytest.mark.needs("zarr")
def test_weights_that_were_put_into_a_zarr_store_are_not_passed_over(tmp_path):
    import zarr

    zarr.open_group(tmp_path, mode="w").create_array("w", data=np.ones(2))
    (tmp_path / "README").write_text("words")
    assert arraycheck("scan", tmp_path).status == 0
    np.save(tmp_path / "extra.npy", [NAN])
    done = arraycheck("scan", tmp_path)
    assert (done.status, "extra.npy" in done.err) == (2, True)


@pytest.mark.needs("zarr")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr(tmp_path, poisoned, version):
    import tensorstore
    import zarr

    store = tmp_path / "run"
    root = zarr.open_group(store, mode="w", zarr_format=version)
    root.create_array("layer/w", data=poisoned, chunks=(6, 7))
    root.create_array("scalar", data=np.array(2.5))
    root.create_array("words", shape=(2,), dtype=str)
    if version == 2:
        root.create_array("table", data=poisoned.view([("x", "f4")]), order="F")
        root.create_array("raw", data=poisoned.astype(ml_dtypes.bfloat16).view("V2"))
    else:
        root.create_array("sharded", data=poisoned, chunks=(5, 5), shards=(10, 15))
    spec = {"driver": {2: "zarr", 3: "zarr3"}[version], "kvstore": (store / "brain").as_uri()}
    array = tensorstore.open(spec, create=True, dtype="bfloat16", shape=(20, 30)).result()
    array.write(poisoned.astype(ml_dtypes.bfloat16)).result()

    done = arraycheck("scan", tmp_path, "--json", "--dtype", "bfloat16")
    rows = {row["name"]: row for row in done.objects}
    assert (done.status, re.findall("passed over.*'(.*)'", done.err)) == (1, ["words"]), done.err
    assert rows.pop("scalar")["max"] == 2.5
    assert set(rows) == {"layer/w", "brain", *(["sharded"] if version == 3 else ["table.x", "raw"])}
    for row in rows.values():
        assert_poisoned(row)
    assert_poisoned(scanned(store / "layer" / "w")[1][None])

    (store / "layer" / "w" / {2: "1.1", 3: "c/1/1"}[version]).write_bytes(b"torn")
    done = arraycheck("scan", store, "--dtype", "bfloat16")
    assert (done.status, re.findall("cannot read.*tensor '(.*?)'", done.err)) == (2, ["layer/w"])


@pytest.mark.needs("zarr")
def test_a_zarr_array_of_pickles_is_refused(tmp_path):
    metadata = {"zarr_format": 2, "shape": [1], "chunks": [1], "order": "C", "fill_value": None}
    metadata |= {"dtype": "<f8", "compressor": None, "filters": [{"id": "pickle"}]}
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    (tmp_path / "0").write_bytes(b"cio\nopen\n(V%s\nVw\ntR." % bytes(tmp_path / "ran"))
    assert arraycheck("scan", tmp_path).status == 2
    assert not (tmp_path / "ran").exists()


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    for module in ("h5py", "tensorstore", "msgpack", "onnx", "gguf", "distributed"):
        monkeypatch.setitem(sys.modules, module, None)
    files = {
        "flax.msgpack": b"\x80",
        "gguf.gguf": b"GGUF",
        "hdf5.h5": b"\x89HDF\r\n\x1a\n",
        "onnx.onnx": b"\x08\x08",
        "orbax/_METADATA": b"{}",
        "zarr/.zgroup": b"{}",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "keras.keras", "w") as archive:
        archive.writestr("model.weights.h5", b"")
    np.save(tmp_path / "sound.npy", [1.0])
    done = arraycheck("scan", tmp_path)
    named = re.findall(r"[/\\](\w+)[.\w]*: .* '(\w+)' extra", done.err)
    extras = ["flax", "gguf", "hdf5", "keras", "onnx", "orbax", "zarr"]
    assert (done.status, named) == (2, [(extra, extra) for extra in extras])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(extras) <= set(project["optional-dependencies"])
    assert "'dask' extra" in arraycheck("scan", tmp_path, "--scheduler", "unused").err


@pytest.mark.needs("dask")
def test_a_cluster_gives_what_one_process_does(tmp_path, monkeypatch):
    from distributed import get_task_stream

    for number in range(8):
        ac.dump(
            {"w": np.full(999, NAN if number == 5 else 10.0**number)},
            tmp_path / f"{number}.safetensors",
        )
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY")
    with local_client() as client:
        monkeypatch.chdir(tmp_path)  # which the workers do not
        arguments = ["scan", ".", "--json", "--fits", "float16"]
        with get_task_stream(client) as tasks:
            done = arraycheck(*arguments, "--scheduler", client.scheduler.address)
    assert done == arraycheck(*arguments)
    assert (done.status, len(done.objects)) == (2, 8)
    assert (len(tasks.data), len({task["worker"] for task in tasks.data})) == (9, 2)
