"""The speed of `stats` on a GPU, beside a device copy, CuPy and PyTorch. It needs hardware."""

import importlib.util

import cupy
import torch
from timing import environment, race, row, section

import arraycheck as ac

SIDE = 2**14
BANDWIDTH_TARGET = 1 / 0.9  # 90% of the bandwidth


def finished(call):
    """Time a call until the device has done what it queued."""

    def call_and_wait():
        call()
        cupy.cuda.runtime.deviceSynchronize()

    return call_and_wait


def six_calls(x):
    counts = [cupy.count_nonzero(mask) for mask in (cupy.isnan(x), cupy.isinf(x), x == 0)]
    return [*counts, x.min(), x.max(), x.mean()]


def large():
    x = cupy.random.standard_normal((SIDE, SIDE), "float32")
    other, tensor = cupy.empty_like(x), torch.from_dlpack(x)
    if ac.stats(x).kernel != "cuda":
        raise SystemExit("the CUDA kernel is not in use")
    copy = finished(lambda: other.data.copy_from_device_async(x.data, x.nbytes))

    def in_reads(work, call, size=x.nbytes, target=None, rounds=31):
        # A copy moves each byte twice.
        seconds = race({"copy": copy, "call": finished(call)}, rounds)
        row(work, seconds["call"] / (seconds["copy"] * size / (2 * x.nbytes)), target)

    def stats_in_reads(work, array, target=None, rounds=31):
        in_reads(f"`stats`, {work}", lambda: ac.stats(array), array.nbytes, target, rounds)

    bandwidth = 2 * x.nbytes / race({"copy": copy}, 31)["copy"]
    section(f"2^28 values. One read is their size over {bandwidth / 1e9:.0f} GB/s.", "reads")
    stats_in_reads("float32", x, BANDWIDTH_TARGET)
    stats_in_reads("bfloat16, held by PyTorch", tensor.bfloat16(), BANDWIDTH_TARGET)
    stats_in_reads("float16", x.astype("float16"))
    stats_in_reads("float8_e4m3fn, held by PyTorch", tensor.to(torch.float8_e4m3fn))
    stats_in_reads("float64", x.astype("float64"))
    stats_in_reads("transposed", x.T)
    stats_in_reads("all but a column", x[:, 1:])
    stats_in_reads("every other value", x[:, ::2])
    stats_in_reads("half -Inf, at random", cupy.where(x > 0, x, cupy.float32("-inf")))
    if importlib.util.find_spec("array_api_compat"):
        with environment(ARRAYCHECK_KERNEL="array-api"):
            stats_in_reads("on the core", x, rounds=3)
    in_reads("`cupy.sum`", x.sum)
    in_reads("`cupy.isfinite(x).all()` (one flag)", lambda: cupy.isfinite(x).all())
    in_reads("six CuPy calls", lambda: six_calls(x))
    in_reads("`torch.aminmax` (min and max only)", lambda: torch.aminmax(tensor))


def small():
    def compare(work, ours, theirs, repeat, target=None):
        seconds = race({"ours": ours, "theirs": theirs}, 31, repeat)
        work = f"`check` of {work} ({seconds['ours'] * 1e6:.0f} µs)"
        row(work, seconds["ours"] / seconds["theirs"], target)

    def peer(x):
        return bool(cupy.isfinite(x).all())

    section("Small arrays, where 1 is `bool(cupy.isfinite(x).all())` of each.", "ratio")
    tree = [cupy.ones(1000, "float32") for _ in range(1000)]
    compare("1,000 values", lambda: ac.check(tree[0]), lambda: peer(tree[0]), 200, 1)
    compare("a tree of 1,000 such", lambda: ac.check(tree), lambda: all(map(peer, tree)), 1)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}; cupy {cupy.__version__}, torch {torch.__version__}")
    large()
    small()
