"""A stand-in for the extension module that sends each buffer to tests/native/driver.cpp."""

import functools
import struct
import subprocess
from pathlib import Path

import numpy as np

from . import cases

ROOT = Path(__file__).parents[2]
KERNEL = ROOT / "backends" / "cpu"

# The compiler, and what runs its output.
BUILDS = {
    "neon": (["aarch64-linux-gnu-g++", "-O3", "-static"], ["qemu-aarch64"]),
    # AVX-512's width on any CPU. `setarch -R` keeps memory where ThreadSanitizer expects it.
    "wide-vectors": (["g++", "-O0", "-DAC_WIDE", "-fsanitize=thread"], ["setarch", "-R"]),
}


@functools.cache
def build(name, folder):
    sources = [KERNEL / f"{stem}.cpp" for stem in ("block", "layout", "machine", "reduce")]
    flags = ["-std=c++17", "-pthread", "-Wno-psabi", "-DAC_ISA=baseline", f"-I{KERNEL}"]
    program = folder / f"driver-{name}"
    main = ROOT / "tests" / "native" / "driver.cpp"
    subprocess.run([*BUILDS[name][0], *flags, main, *sources, "-o", program], check=True)
    return program


class Driver:
    def __init__(self, name, folder):
        command = [*BUILDS[name][1], build(name, folder)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def plan(self, instruction_set, *fields):
        return fields

    def reduce(self, plan, x, wanted, threads):
        memory, start = cases.span(x)
        header = [*plan, wanted, threads, x.ndim, start, memory.size, *x.shape, *x.strides]
        self.process.stdin.write(np.array(header, "<i8").tobytes() + memory.tobytes())
        self.process.stdin.flush()
        reply = struct.unpack("<9q4d", self.process.stdout.read(13 * 8))
        *counts, low, high, exponent, first, total, squares, low_value, high_value = reply

        kind, part_bytes, parts = plan[:3]
        offset = 2 ** (8 * part_bytes - 1) if kind == 2 else 0
        extremes = (low_value, high_value) if kind >= 3 else (low + offset, high + offset)
        terms = 0 if wanted else (x.size - sum(counts[:3])) * parts
        first_bad = None if first >= x.size else tuple(map(int, np.unravel_index(first, x.shape)))
        return (x.size, *counts, *extremes, terms, total, squares, exponent, first_bad, "cpu")
