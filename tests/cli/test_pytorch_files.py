"""What `torch.save` writes, which is read without PyTorch and without running the pickle."""

import argparse
import array
import collections
import dataclasses
import datetime
import enum
import io
import os
import pathlib
import pickle
import random
import re
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support.checkpoints import (
    INF,
    NAN,
    assert_every_cut_is_refused,
    assert_holds,
    assert_refused,
    float4_of,
    replace_value,
    scan_in_a_process,
    small_blocks,  # noqa: F401
    weights,
)
from support.command import arraycheck, scanned

pytestmark = pytest.mark.needs("checkpoints")


@pytest.fixture(params=["zip", "older"])
def save(request, torch, tmp_path):
    def save(content, **options):
        is_zip = request.param == "zip"
        torch.save(content, tmp_path / "x.pt", _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / "x.pt"

    return save


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("nan_at", [None, (7, 3)])
def test_every_dtype_and_view(torch, save, nan_at):
    x = torch.tensor(weights(12, 10, nan_at=nan_at))
    names = """float64 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu
        complex32 complex64 complex128"""
    content = {name: x.to(getattr(torch, name)) for name in names.split()}
    for name in "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64".split():
        content[name] = torch.arange(99).to(getattr(torch, name))
    content |= {
        "transposed": x.T,
        "sliced": x[1::2, 1::2],
        "column": x[:, 3],
        "expanded": x[7].expand(4, 10),
        "channels_last": x.reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "one": x[7, 3],
        "none": x[:0],
        "parameter": torch.nn.Parameter(x),
        "tied": x,
        "conjugated": torch.complex(x, 2 * x).conj(),
        "negated": torch.complex(x, 2 * x).conj().imag,
    }
    pairs = torch.arange(24).byte().reshape(4, 6)[1:]
    path = save(content | {"float4": pairs.view(torch.float4_e2m1fn_x2)})
    assert_holds(path, content | {"float4": float4_of(pairs.numpy())})


@pytest.mark.filterwarnings("ignore:.*(quantiz|nested|Sparse|TypedStorage)")
def test_quantized_nested_and_sparse_tensors(torch, save):
    x = torch.tensor(weights(4, 6))
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
    quantized = {
        "whole": torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
        "by_row": torch.quantize_per_channel(x, scales, zeros, 0, torch.quint8),
        "nibbles": torch.quantize_per_tensor(x, 0.3, 8, torch.quint4x2),
    }
    nested = torch.nested.nested_tensor([x, x[:1] / 0])
    expected = {name: q.dequantize() for name, q in quantized.items()}
    assert_holds(save(quantized | {"n": nested}), expected | {"n.0": x, "n.1": x[:1] / 0})

    x[2, 5] = NAN
    jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    path = save({"csr": x.to_sparse_csr(), "coo": x.bfloat16().to_sparse(), "jagged": jagged})
    bad = {name: row["first_bad"] for name, row in scanned(path)[1].items() if not row["ok"]}
    assert bad == dict.fromkeys(["csr", "coo", "jagged._values"], [2, 5])  # noqa: RUF024


@pytest.mark.filterwarnings("ignore:.*Sparse")
def test_a_sparse_index_past_the_end_is_refused(torch, save, monkeypatch):
    path = save({"s": torch.sparse_coo_tensor([[10**9]], [1.0], (3,), check_invariants=False)})
    assert_refused(path, "damaged sparse tensor")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "the 'torch' extra" in arraycheck("scan", path).err


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Config:
    rate: float
    mode: Mode = Mode.FAST
    parent: object = None


class Slotted:
    __slots__ = ("table",)


class Attributes(dict):
    pass


Pair = collections.namedtuple("Pair", "low high")


def training_state(torch):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    config = Config(0.1)
    config.parent = Config(0.2, parent=config)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "steps": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict(),
        "args": argparse.Namespace(
            clip=INF, bounds=(-INF, INF), out=pathlib.PurePath("a"), device=torch.device("cpu")
        ),
        "config": config,
        "started": datetime.date(2020, 1, 2),
        "best_loss": np.float64(INF),
        "accuracy": np.float32(0.5),
        "epoch": np.int64(3),
        "activation": torch.nn.functional.gelu,
        "rng": [random.getstate(), np.random.get_state(), np.random.default_rng(0)],
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_training_state_is_sound_until_a_weight_is_not(torch, save, protocol):
    state = training_state(torch)
    done = arraycheck("scan", "--json", path := save(state, pickle_protocol=protocol))
    rows = {row["name"]: row for row in done.objects}
    assert (done.status, all(row["ok"] for row in rows.values())) == (0, True), done.err
    assert (rows["accuracy"]["max"], rows["config.parent.rate"]["max"]) == (0.5, 0.2)
    infinite = re.findall(r"'(.*)': it is infinite", done.err)
    assert set(infinite) >= {"scheduler.best", "args.clip", "args.bounds", "best_loss"}
    assert arraycheck("compare", path, path).status == 0

    state["optimizer"]["state"][0]["exp_avg"][1, 2] = INF
    state["config"].rate = state["scheduler"]["best"] = NAN
    state |= {"temperature": torch.tensor(INF), "losses": [1.0, INF]}
    status, rows = scanned(save(state, pickle_protocol=protocol))
    bad = ["optimizer.state.0.exp_avg", "scheduler.best", "config.rate", "temperature", "losses"]
    assert (status, [name for name, row in rows.items() if not row["ok"]]) == (1, bad)


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_arrays_are_found_inside_any_object(torch, save, protocol):
    x = weights(5, 6, nan_at=(4, 1))
    slotted, tagged, inner = Slotted(), torch.ones(2), io.BytesIO()
    slotted.table, tagged.scale = x, torch.tensor(x)
    torch.save({"amax": torch.tensor(x)}, inner)
    content = {
        "args": argparse.Namespace(mean=x, fortran=np.asfortranarray(x), swapped=x.astype(">f8")),
        "slotted": slotted,
        "mapping": Attributes(w=x.astype(ml_dtypes.bfloat16)),
        "pair": Pair(None, x),
        "queue": collections.deque([x]),
        "objects": np.array([x, None], object),
        "table": x.view([("a", "f4")]),
        "buffer": array.array("f", x[4]),
        "tagged": tagged,
        "extra_state": inner.getvalue(),
        "by_tensor": {torch.tensor(x): "only a key"},
    }
    rows = scanned(save(content, pickle_protocol=protocol))[1]
    bad = {re.sub(r"storage\.\d+", "storage", n): r["first_bad"] for n, r in rows.items()}
    names = """args.mean args.fortran args.swapped slotted.table mapping.w pair.1 queue.0 objects.0
        table.a tagged.scale extra_state.amax"""
    expected = {name: [4, 1] for name in names.split()} | {"tagged": None, "storage": [25]}
    assert bad == expected | {"buffer.1" if protocol == 2 else "buffer": [1]}


def test_bytes_that_may_be_arrays_are_not_passed_over(torch, save):
    assert arraycheck("scan", save({"w": torch.ones(2), "vocabulary": b"a b " * 9999})).status == 0
    assert_refused(save({"w": torch.ones(2), "blob": weights(9999).tobytes()}), "'blob'")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_whole_model_has_the_names_of_its_state_dict(torch, save, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(torch.nn.Linear(4, 2)))
    torch.jit.trace(model, torch.ones(4)).save(tmp_path / "traced.pt")
    assert_holds(tmp_path / "traced.pt", model.state_dict())
    model[1][0].bias.data[1] = NAN
    assert_holds(save(model), model.state_dict())
    frozen = torch.jit.freeze(torch.jit.script(model.eval()))  # its weights are constants
    frozen.save(tmp_path / "frozen.pt")
    assert arraycheck("scan", tmp_path / "frozen.pt").status == 1


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_that_a_pickle_names_is_imported_or_called(torch, save, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    for call in [(os.system, (f"touch {ran}",)), (subprocess.call, (["touch", str(ran)],))]:
        assert_refused(save({"w": torch.ones(2), "x": Call(*call)}), "a pickled call of")
    assert scanned(save({"w": torch.ones(2), "x": Call(os.mkdir, (str(ran),))}))[0] == 0

    (tmp_path / "argpxrse.py").write_text(f"open({str(ran)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "renamed.pt"
    torch.save(argparse.Namespace(w=torch.ones(2)), path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"argparse", b"argpxrse"))
    assert list(scanned(path)[1]) == ["w"]
    assert not ran.exists()


def test_a_pickle_past_a_limit_is_refused(torch, tmp_path):
    path = tmp_path / "x.pt"
    wide, deep = [1.0], [1.0]
    for _ in range(12):
        wide = [wide] * 10
    for _ in range(150):
        deep = {"a": deep}
    for content, cause in [
        (wide, "repeats the same containers"),
        (deep, "limit of 100 levels"),
        (torch.ones(1).expand(10**15), "repeats its storage"),
    ]:
        torch.save(content, path)
        done = arraycheck("scan", path)
        assert (done.status, cause in done.err) == (2, True)
    for opcodes, cause in [(b"]r\xff\xff\xff\x7f", "numbers an object"), (b"\x82\x01", "registry")]:
        with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
            archive.writestr("x/data.pkl", pickle.PROTO + b"\2" + opcodes + pickle.STOP)
        assert_refused(tmp_path / "x.pt", cause)


def test_a_file_that_is_cut_or_goes_on_is_refused(torch, save):
    path = save({"a": torch.ones(300), "b": torch.ones(2)})
    assert_every_cut_is_refused(path)
    content = path.read_bytes()
    for more in (content, b"\0"):
        path.write_bytes(content + more)
        assert_refused(path, "x.pt")
        assert arraycheck("scan", path, "--include", "a").status == 2


def test_checksums_are_verified_where_they_were_written(torch, tmp_path):
    x, path = weights(40, 30), tmp_path / "x.pt"
    content = {"other": torch.ones(3), "rows": torch.tensor(x)[:5]}
    for place in [(2, 2), (30, 2)]:  # in the view, and in the rest of its storage
        torch.save(content, path)
        replace_value(path, x[place], 1)
        assert_refused(path, "tensor 'rows'", "Bad CRC-32")
        assert list(scanned(path)[1]) == ["other"]
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(content, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(path, content)


def rezipped(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (entries | change).items():
            if data is not None:
                archive.writestr(f"x/{name}", data)
    return path


def test_an_archive_that_was_rewritten(torch, tmp_path):
    x, path = weights(20, 30, nan_at=(3, 4)), tmp_path / "x.pt"
    torch.save({"w": torch.tensor(x)}, path)
    assert_holds(rezipped(path, {}), {"w": x})
    assert_holds(rezipped(path, {"byteorder": "big", "data/0": x.byteswap().tobytes()}), {"w": x})
    assert_refused(rezipped(path, {"data/1": bytes(4)}), "a storage that the pickle does not use")
    assert_refused(rezipped(path, {"data/0": bytes(4)}), "reaches past the 4 bytes")
    assert_refused(rezipped(path, {"data/0": None}), "lacks its entry x/data/0")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_exported_program_is_not_passed_over(torch, tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    ac.dump([1.0], tmp_path / "sound.npy")
    assert_refused(tmp_path, "model.pt2: it is an exported PyTorch program")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_large_checkpoint_takes_little_memory_and_no_pytorch(torch, save):
    path = save({"column": torch.zeros(10_000, 8_000)[:, 5], "args": argparse.Namespace()})
    done, megabytes = scan_in_a_process(path)
    path.unlink()
    assert done.stdout.endswith("10,000 values in 1 file: no NaN or Inf\n")
    assert (megabytes < 150, "torch" in done.stderr.split()) == (True, False)
