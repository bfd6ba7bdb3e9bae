"""`arraycheck scan` on the formats that need no other library."""

import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac
from arraycheck.files import stored

from support import cases, oracle
from support.command import arraycheck, scanned
from support.process import run_python

NAN = float("nan")
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few hundred values take many blocks."""
    monkeypatch.setattr(stored, "BLOCK_BYTES", 96)


def assert_row(row, x):
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in row.items()}
    fields |= {name: NAN for name in ("min", "max", "mean") if row[name] is None}
    fields["norm"] = math.inf if row["norm"] is None else row["norm"]
    assert oracle.mismatches(types.SimpleNamespace(**fields), oracle.expected(x), 1e-6) == []


def layouts(x):
    yield "c", x
    yield "fortran", np.asfortranarray(x)
    yield "big-endian", x.astype(x.dtype.newbyteorder(">"))
    yield "0-d", x[0, 0, 0, ...]
    yield "empty", x[:, :0]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int16", "bool"])
def test_numpy_files_in_every_layout(tmp_path, dtype):
    x = cases.random_values(np.random.default_rng(1), np.dtype(dtype), 7 * 11 * 13)
    arrays = dict(layouts(x.reshape(7, 11, 13)))
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "all.npz", **arrays)
        status, rows = scanned(tmp_path / "all.npz")
        assert (status, list(rows)) == (int(not np.isfinite(x).all()), list(arrays))
        for name, array in arrays.items():
            assert_row(rows[name], array)
    for array in arrays.values():
        np.save(tmp_path / "x.npy", array)
        assert_row(scanned(tmp_path / "x.npy")[1][None], array)


@pytest.mark.usefixtures("small_blocks")
def test_the_first_bad_index_of_a_fortran_array_is_in_c_order(tmp_path):
    x = np.ones((40, 50), order="F")
    x[39, 0] = x[2, 49] = NAN
    np.save(tmp_path / "x.npy", x)
    assert scanned(tmp_path / "x.npy")[1][None]["first_bad"] == [2, 49]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "uint8"])
def test_safetensors_raw_and_untyped_files(tmp_path, name):
    x = cases.random_values(np.random.default_rng(2), cases.BY_NAME[name], 600).reshape(20, 30)
    ac.dump({"w": x, "none": x[:0], "one": x[0, 0]}, tmp_path / "x.safetensors")
    rows = scanned(tmp_path / "x.safetensors")[1]
    for key, array in {"w": x, "none": x[:0], "one": x[0, 0]}.items():
        assert_row(rows[key], array)
    x.tofile(tmp_path / "x.bin")
    assert_row(scanned(tmp_path / "x.bin", "--dtype", name)[1][None], x.reshape(-1))
    np.save(tmp_path / "x.npy", x)
    assert_row(scanned(tmp_path / "x.npy", "--dtype", name)[1][None], x)
    for file in ["x.bin"] + ["x.npy"] * hasattr(ml_dtypes, name):
        done = arraycheck("scan", tmp_path / file)
        assert (done.status, done.out) == (2, "")
        assert "--dtype" in done.err


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_numeric_fields_of_a_structured_array(tmp_path, order):
    inner = np.dtype([("u", ">f8"), ("when", "M8[s]")])
    x = np.zeros((5, 6), [("id", "U3"), ("温度", "f4", (2, 3)), ("in", inner, (2,))], order=order)
    x["温度"] = np.arange(180).reshape(5, 6, 2, 3)
    x["in"]["u"][3, 1, 1] = np.inf
    np.savez_compressed(tmp_path / "x.npz", t=x)
    np.save(tmp_path / "x.npy", x)
    for file, prefix in [("x.npy", ""), ("x.npz", "t.")]:
        done = arraycheck("scan", tmp_path / file, "--json")
        heat, u = done.objects
        assert (done.status, heat["name"], u["name"]) == (1, f"{prefix}温度", f"{prefix}in.u")
        assert_row(heat, x["温度"])
        assert_row(u, x["in"]["u"])
        assert re.findall(r"passed over.*'(.*)'", done.err) == [f"{prefix}id", f"{prefix}in.when"]


def test_a_format_is_told_by_its_content(tmp_path):
    ac.dump({"s": [NAN]}, tmp_path / "a.safetensors")
    np.save(tmp_path / "b.npy", [NAN])
    np.savez(tmp_path / "c.npz", z=[NAN])
    for old, new in [("a.safetensors", "a.bin"), ("b.npy", "b.safetensors"), ("c.npz", "c")]:
        (tmp_path / old).rename(tmp_path / new)
    status, rows = scanned(tmp_path, "--dtype", "uint8")
    assert status == 1
    assert {name: row["num_nan"] for name, row in rows.items()} == {"s": 1, None: 1, "z": 1}


@pytest.fixture
def checkpoint(tmp_path):
    ac.dump(
        {"a.weight": np.ones((2, 3)), "a.bias": np.ones(2)},
        tmp_path / "m-00001-of-00002.safetensors",
    )
    ac.dump({"b.weight": np.array([1, NAN, -np.inf])}, tmp_path / "m-00002-of-00002.safetensors")
    shards = dict.fromkeys(["a.weight", "a.bias"], "m-00001-of-00002.safetensors")
    shards["b.weight"] = "m-00002-of-00002.safetensors"
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def test_the_table_has_the_bad_tensors_first_and_lists_what_was_passed_over(checkpoint):
    done = arraycheck("scan", checkpoint)
    assert (done.status, done.err) == (1, "")
    assert [re.sub(" +", " ", line) for line in done.out.splitlines()] == [
        "file tensor array status min max mean norm zeros",
        "m-00002-of-00002.safetensors b.weight float64[3] 1 NaN, 1 -Inf, first at [1] 1 1 1 1 0",
        "m-00001-of-00002.safetensors a.weight float64[2, 3] ok 1 1 1 2.449 0",
        "m-00001-of-00002.safetensors a.bias float64[2] ok 1 1 1 1.414 0",
        f"passed over {checkpoint / 'config.json'}: not in a known format",
        "3 tensors, 11 values in 2 files: 1 with NaN or Inf (b.weight)",
    ]


def test_json_has_the_fields_of_stats_and_the_file(checkpoint):
    row = scanned(checkpoint / "m.safetensors.index.json")[1]["b.weight"]
    fields = {name for name in dir(ac.Stats) if not name.startswith("_")}
    fields -= {"leaves", "skipped", "to_dict"}
    assert set(row) == {*fields, "file"}
    assert row["file"] == str(checkpoint / "m-00002-of-00002.safetensors")


def test_name_filters(checkpoint):
    def names(*flags):
        status, rows = scanned(checkpoint, *flags)
        return status, list(rows)

    assert names("--include", "*.weight") == (1, ["a.weight", "b.weight"])
    assert names("--include", "*.weight", "--exclude", "b.*") == (0, ["a.weight"])
    assert names("--include", "a.bias", "--include", "m-00002*") == (1, ["a.bias", "b.weight"])
    assert names("--include", "weight") == (2, [])
    (checkpoint / "broken.npy").write_bytes(b"?")
    assert names("--exclude", "b.*")[0] == 2
    assert names("--exclude", "b*") == (0, ["a.weight", "a.bias"])


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_not_sound(checkpoint, with_index):
    (checkpoint / "m-00002-of-00002.safetensors").unlink()
    if not with_index:
        (checkpoint / "m.safetensors.index.json").unlink()
    done = arraycheck("scan", checkpoint)
    assert done.status == 2
    assert (
        done.err.count("m-00002-of-00002.safetensors: this shard of the checkpoint is missing") == 1
    )


def test_a_tensor_that_its_shard_lacks_is_not_sound(checkpoint):
    ac.dump({"other": [1.0]}, checkpoint / "m-00002-of-00002.safetensors")
    done = arraycheck("scan", checkpoint)
    assert done.status == 2
    assert "'b.weight': the index lists it" in done.err


def test_one_unreadable_file_does_not_stop_the_rest(checkpoint):
    (checkpoint / "a.npy").write_bytes(b"\x93NUMPY")
    (checkpoint / "gone.npy").symlink_to("nowhere")
    (checkpoint / "loop").symlink_to(".")
    done = arraycheck("scan", checkpoint / "absent.npy", checkpoint, checkpoint, "--json")
    assert (done.status, len(done.objects)) == (2, 3)
    assert set(re.findall(r"cannot read .*/(\w+)\.npy", done.err)) == {"a", "gone", "absent"}


def test_what_git_and_macos_leave_in_a_directory_is_passed_over(checkpoint):
    ac.dump([NAN], checkpoint / ".git" / "object.npy")
    (checkpoint / "._m-00001-of-00002.safetensors").write_bytes(b"\0\5\x16\7\0\2")
    done = arraycheck("scan", checkpoint, "--json")
    assert (done.status, len(done.objects), done.err.count("passed over")) == (1, 3, 3)


@pytest.mark.usefixtures("small_blocks")
def test_a_system_without_preadv(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    x = cases.random_values(np.random.default_rng(4), np.dtype("f4"), 5000)
    np.save(tmp_path / "x.npy", x)
    assert_row(scanned(tmp_path)[1][None], x)


def test_nothing_to_check_is_never_sound(tmp_path):
    assert arraycheck("scan", tmp_path).status == 2
    with pytest.raises(SystemExit, match="2"):
        arraycheck("scan", "")
    ac.dump({}, tmp_path / "none.safetensors")
    np.save(tmp_path / "words.npy", ["a"])
    done = arraycheck("scan", tmp_path)
    assert done.status == 2
    assert "nothing was checked" in done.err


@pytest.mark.usefixtures("small_blocks")
def test_fits(tmp_path):
    wide = np.random.default_rng(3).lognormal(0, 9, (30, 20)).astype(np.float32)
    tree = {"fine": np.ones(2), "wide": wide, "tiny": np.full(2, 1e-9), "ids": np.array([10**6])}
    ac.dump(tree, tmp_path / "x.safetensors")
    status, rows = scanned(tmp_path, "--fits", "float16")
    fit = ac.fits(wide, "float16")
    assert rows["wide"]["fit"] == {k: v for k, v in vars(fit).items() if k != "leaves"}
    assert min(fit.num_overflow, fit.num_underflow, fit.num_subnormal) > 0
    assert (status, rows["ids"]["fit"], rows["fine"]["fit"]["ok"]) == (1, None, True)
    table = arraycheck("scan", tmp_path, "--fits", "fp16").out
    assert re.findall(r"(\w+) .* (\w+flows)", table) == [
        ("wide", "overflows"),
        ("tiny", "underflows"),
    ]
    assert arraycheck("scan", tmp_path, "--fits", "bfloat16").status == 0
    assert "dtype must be one of" in arraycheck("scan", tmp_path, "--fits", "int8").err


def test_names_stay_text_in_the_terminal(tmp_path):
    name = "\x1b[2J\nok\u202e"
    ac.dump({name: [NAN]}, tmp_path / f"{name}.safetensors")
    (tmp_path / f"{name}.npy").touch()
    (tmp_path / f"{name}.txt").touch()
    done = arraycheck("scan", tmp_path)
    assert all(line.isprintable() for line in (done.out + done.err).split("\n"))
    assert (done.out + done.err).count(r"\x1b[2J\nok\u202e") == 4
    assert list(scanned(tmp_path)[1]) == [name]


def test_a_file_that_shrinks_while_it_is_read_is_not_sound(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.ones(10_000))
    tiles = stored.Stored.tiles
    monkeypatch.setattr(
        stored.Stored, "tiles", lambda self: os.truncate(tmp_path / "x.npy", 500) or tiles(self)
    )
    done = arraycheck("scan", tmp_path)
    assert done.status == 2
    assert "ended early" in done.err


@posix
def test_large_files_take_little_memory_and_no_other_library(tmp_path):
    size = 400 << 20
    header = json.dumps({"x": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}})
    start = len(header).to_bytes(8, "little") + header.encode()
    (tmp_path / "x.safetensors").write_bytes(start)
    os.truncate(tmp_path / "x.safetensors", len(start) + size)
    done = run_python(
        """
        import re, sys
        from arraycheck.cli.main import main
        status = main(["scan", sys.argv[1]])
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        print(status, peak, *sys.modules, file=sys.stderr)
        """,
        tmp_path,
    )
    status, peak, *modules = done.stderr.split()
    assert (status, f"{size // 2:,} values" in done.stdout) == ("0", True)
    assert int(peak) < 150_000
    assert not {"torch", "jax", "ml_dtypes", "tqdm", "zipfile", "fractions"} & set(modules)


@posix
def test_a_terminal_gets_colour_and_a_progress_bar(checkpoint):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    env = {**os.environ, "NO_COLOR": "", "TERM": "xterm"}
    command = [sys.executable, "-m", "arraycheck", "scan", checkpoint]
    assert subprocess.run(command, stdout=theirs, stderr=theirs, env=env).returncode == 1
    os.write(theirs, b"\0")  # a terminal hands its text on in pieces, so mark the end
    data = b""
    while not data.endswith(b"\0"):
        data += os.read(ours, 1 << 16)
    screen = data.decode()
    os.close(ours)
    os.close(theirs)
    assert re.search(r"scanning: +0%\|", screen)
    assert "\x1b[31mm-00002" in screen


@posix
def test_a_closed_pipe_leaves_the_status_as_it_is(checkpoint):
    reader, writer = os.pipe()
    os.close(reader)
    command = [Path(sysconfig.get_path("scripts"), "arraycheck"), "scan", checkpoint]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
