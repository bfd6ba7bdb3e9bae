"""The speed and memory of the command line, as whole processes.

    python benchmarks/cli.py [--fraction 0.05] [--checkpoint FILE] [--json-only]

It needs 4 GB in the temporary directory, and as much free memory for the file cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from timing import machine, race, row, section

COMMAND = [sys.executable, "-m", "arraycheck"]
BLOCK = np.random.default_rng(0).standard_normal(2**24, np.float32)

SIX_CALLS = """
import sys, numpy as np
from safetensors.numpy import load_file
for x in load_file(sys.argv[1]).values():
    np.isnan(x).sum(), np.isinf(x).sum(), np.count_nonzero(x == 0), x.min(), x.max(), x.mean()
"""
PLAIN_READ = """
import sys
buffer = bytearray(1 << 20)
with open(sys.argv[1], "rb", buffering=0) as file:
    while file.readinto(buffer):
        pass
"""
# A child's peak memory starts from its parent's, so a small process starts the measured one.
PEAK = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
LINE = (
    "[PRECISION] in [device=gpu:0, op=aten.{op}, tensor=model.layers.{layer}.mlp, dtype={dtype}], "
    "numel=786432, num_zero={zeros}, max={peak:e}, min=-{peak:e}, mean={mean:e}, norm={norm:e}, "
    "step={step}, phase=forward, backend=torch, kernel=cuda, shape=8x128x768, num_subnormal=0, "
    "file=/home/user/project/model.py, line={line}, format=1\n"
)
OPS = ("addmm", "add", "mul", "mul", "gelu", "view", "native_layer_norm")


def process(*command):
    return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def cost(*arguments, status=0):
    """Return the command's seconds and its peak megabytes."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PEAK, *COMMAND, *arguments])
    seconds = time.perf_counter() - start
    returned, peak = map(int, output.split())
    assert returned == status, (arguments, returned)
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def write_array(path, blocks):
    """Write one large float32 array, which is the hard case for memory."""
    size = blocks * BLOCK.size

    def write(file, *, as_npy):
        if as_npy:
            header = {"descr": "<f4", "fortran_order": False, "shape": (size,)}
            np.lib.format.write_array_header_1_0(file, header)
        for _ in range(blocks):
            file.write(BLOCK.data)

    if path.suffix == ".npz":
        # Level 0 is a deflate stream that is quick to write. It takes the compressed route.
        method = zipfile.ZIP_DEFLATED if path.stem == "deflated" else zipfile.ZIP_STORED
        with (
            zipfile.ZipFile(path, "w", method, compresslevel=0) as archive,
            archive.open("x.npy", "w", force_zip64=True) as file,
        ):
            write(file, as_npy=True)
    else:
        with path.open("wb") as file:
            if path.suffix == ".safetensors":
                entry = {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}
                header = json.dumps({"x": entry}).encode()
                file.write(len(header).to_bytes(8, "little") + header)
            write(file, as_npy=path.suffix == ".npy")
    with path.open("rb+") as file:
        os.fsync(file.fileno())  # or the writing goes on during the timing


def checkpoint(path):
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    scan, script = process(*COMMAND, "scan", path), process(sys.executable, "-c", SIX_CALLS, path)
    seconds = race({"scan": scan, "script": script}, rounds=11)
    section(f"A cached checkpoint of {Path(path).stat().st_size / 1e6:.0f} MB.", "ratio")
    work = f"`scan` ({seconds['scan']:.2f} s) / loading it and the six NumPy calls"
    row(work, seconds["scan"] / seconds["script"], 0.5)


def large_files(folder, fraction):
    blocks = max(1, round(64 * fraction))
    section(f"One cached float32 array of {blocks * BLOCK.nbytes / 2**30:.3g} GiB.", "figure")
    for name in ("x.safetensors", "x.npy", "x.npz", "x.bin", "deflated.npz"):
        write_array(path := folder / name, blocks)
        arguments = ["scan", path, "--dtype", "float32"]
        label = "compressed .npz" if name.startswith("deflated") else path.suffix
        row(f"MB for {label}", cost(*arguments)[1], 256)
        if name.startswith("x"):
            read = process(sys.executable, "-c", PLAIN_READ, path)
            seconds = race({"scan": process(*COMMAND, *arguments), "read": read}, rounds=3)
            work = f"`scan` of {label} / a plain read ({seconds['read']:.2f} s)"
            row(work, seconds["scan"] / seconds["read"], 1.5)
        if name == "x.safetensors":
            seconds, megabytes = cost(*arguments, "--fits", "float16")
            row(f"MB for {label} with `--fits` ({seconds:.1f} s)", megabytes, 256)
        path.unlink()


def write_logs(folder, records):
    """Write a float32 run, and a float16 one with casts, missing operations and a late drift."""
    rng = np.random.default_rng(0)
    peaks, dice = rng.lognormal(0, 1, records).tolist(), rng.random(records).tolist()
    with (folder / "a").open("w") as a, (folder / "b").open("w") as b:
        for i, (peak, die) in enumerate(zip(peaks, dice, strict=True)):
            step, place = divmod(i, 1000)
            site = {"op": OPS[place % 7], "layer": place // 14, "line": 100 + place % 14}
            for file, dtype, value in (a, "fp32", peak), (b, "fp16", peak * (1 + die / 1000)):
                value *= 2 if file is b and i == records - 5 else 1
                figures = {"peak": value, "mean": value / 50, "norm": value * 200, "zeros": i % 900}
                if file is b and die > 0.99:
                    file.write(
                        LINE.format(**site | {"op": "_to_copy"}, **figures, dtype=dtype, step=step)
                    )
                if file is a or die > 0.01 or i > records - 20:
                    file.write(LINE.format(**site, **figures, dtype=dtype, step=step))
    return folder / "a", folder / "b"


def logs(folder, fraction):
    records = round(1_000_000 * fraction)
    section(f"Logs of {records:,} records a side, with 1% casts and 1% missing.", "figure")
    quarter, _ = cost("compare", *write_logs(folder, records // 4), status=1)
    a, b = write_logs(folder, records)
    page = folder / "page.html"
    seconds, megabytes = cost("compare", a, b, status=1)
    row("seconds for `compare`", seconds, 30)
    row("MB for `compare`", megabytes, 1000)
    row("its time / that for a quarter of the records", seconds / quarter, 5)
    for label, arguments, status in [("compare", [a, b], 1), ("report", [a], 0)]:
        seconds, megabytes = cost(label, *arguments, "--html", page, status=status)
        work = f"MB of the page of `{label} --html` ({seconds:.1f} s, {megabytes:.0f} MB)"
        row(work, page.stat().st_size / 1e6, 5)


def json_output(folder, fraction):
    records = round(1_000_000 * fraction)
    section(f"`compare --json` / `compare`, on logs of {records:,} records a side.", "ratio")
    logs = write_logs(folder, records)
    # An rtol that nothing meets makes a finding of nearly every row, and each needs its sentence.
    for label, options in [("few findings", []), ("a finding in each row", ["--rtol", "0"])]:
        plain, _ = cost("compare", *logs, *options, status=1)
        seconds, megabytes = cost("compare", *logs, *options, "--json", status=1)
        row(f"{label} ({seconds:.1f} s, {megabytes:.0f} MB)", seconds / plain, 1.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fraction", type=float, default=1.0, help="of the full sizes")
    parser.add_argument("--checkpoint", help="a safetensors file (default: download distilgpt2)")
    parser.add_argument("--json-only", action="store_true", help="time only compare --json")
    options = parser.parse_args()
    print(f"{machine()}; numpy {np.__version__}")
    with tempfile.TemporaryDirectory() as name:
        if not options.json_only:
            checkpoint(options.checkpoint)
            large_files(Path(name), options.fraction)
            logs(Path(name), options.fraction)
        json_output(Path(name), options.fraction)


if __name__ == "__main__":
    main()
