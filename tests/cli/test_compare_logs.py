"""Comparing two logs."""

import dataclasses
import gzip
import random

import numpy as np
import pytest

import arraycheck as ac

from support.command import DATA, arraycheck, line, write_log

FP32, FP16, BF16 = (DATA / f"paddle-{name}" for name in ("fp32", "fp16", "bf16"))


@pytest.fixture
def compare(tmp_path):
    def run(a, b, **options):
        return ac.compare(write_log(tmp_path / "a", a), write_log(tmp_path / "b", b), **options)

    return run


def found(comparison):
    return [(row.index, row.finding) for row in comparison.findings]


def test_paddles_float16_run_overflows_and_underflows():
    expected = [(2, "non-finite"), (3, "non-finite"), (4, "non-finite"), (11, "underflow")]
    comparison = ac.compare(FP32, str(FP16))
    assert found(comparison) == found(ac.compare(FP16, FP32)) == expected
    assert [row.a for row in comparison.rows] == ac.read_log(FP32)
    assert (comparison.first.op, comparison.first.b.num_inf) == ("scale", 3)
    done = arraycheck("compare", FP32, FP16)
    assert done.status == 1
    assert done.out.splitlines()[:3] == [
        "The runs part at record 3 of 12: non-finite",
        "  scale",
        "  float16 overflow: b has 3 Inf, where a reaches 99852 and float16 ends at 65504",
    ]


def test_paddles_bfloat16_run_agrees():
    comparison = ac.compare(FP32, BF16)
    assert (comparison.first, comparison.ok, len(comparison.rows)) == (None, True, 12)
    assert arraycheck("compare", FP32, BF16).status == 0
    assert arraycheck("compare", FP32, BF16, "--rtol", "1e-3").status == 1


def test_json_has_the_fields_of_the_rows(tmp_path):
    write_log(tmp_path, (FP16 / "worker_cpu").read_text().splitlines()[1:])
    objects = arraycheck("compare", FP32, tmp_path, "--json").objects
    rows = [dataclasses.asdict(row) for row in ac.compare(FP32, tmp_path).rows]
    assert objects[0]["b"] is None
    assert objects[2]["b"]["min"] is None
    assert [objects[i] for i in (0, 1, 11)] == [rows[i] for i in (0, 1, 11)]


@pytest.mark.parametrize(
    ("a", "b", "finding"),
    [
        ({}, {"peak": 1.0002}, None),
        ({}, {"peak": 1.001}, "drift"),
        ({}, {"peak": 1.02, "dtype": "fp16"}, None),
        ({}, {"peak": 1.05, "dtype": "fp16"}, "drift"),
        ({}, {"peak": 1.05, "dtype": "bf16"}, None),
        ({}, {"peak": 100.0, "dtype": "bf16"}, "drift"),
        ({"low": 1e-9}, {"low": -1e-9}, None),
        ({"low": -0.5}, {"low": 0.5}, "drift"),
        ({"peak": 1e-7}, {"peak": 1.2e-7, "dtype": "fp16"}, None),
        ({"peak": 1e-9}, {"peak": 0.0, "zeros": 100, "dtype": "fp16"}, "underflow"),
        ({"peak": 2e-7}, {"peak": 1.8e-7, "zeros": 30, "dtype": "fp16"}, "underflow"),
        ({"low": 0.0}, {"low": 0.0, "zeros": 70, "dtype": "fp16"}, None),
        ({}, {"peak": 0.0, "zeros": 100}, "drift"),
        ({"low": -3.4028e38}, {"low": -65504.0, "dtype": "fp16"}, None),
        ({"low": -3.4028e38}, {"low": -65504.0, "dtype": "fp16", "peak": 2.0}, "drift"),
        ({"low": -65504.0}, {"low": -65000.0}, "drift"),
        ({"nan": 1}, {}, "non-finite"),
        ({"inf": 1}, {"nan": 1}, "non-finite"),
        ({"inf": 1, "num_posinf": 1}, {"inf": 1, "num_neginf": 1}, "non-finite"),
        ({"inf": 5}, {"inf": 5}, None),
        ({"inf": 5}, {"inf": 5, "peak": 2.0}, "drift"),
    ],
)
def test_what_the_dtypes_explain(compare, a, b, finding):
    for x, y in [(a, b), (b, a)]:
        (row,) = compare([line(**x)], [line(**y)]).rows
        assert (row.finding, bool(row.reason)) == (finding, bool(finding))


def test_a_wide_operation_inherits_the_error_of_a_narrow_one(compare):
    a = [line("first"), line("matmul"), line("sum")]
    b = [line("first", 1.01), line("matmul", 1.01, dtype="fp16"), line("sum", 1.01)]
    assert found(compare(a, b)) == [(0, "drift")]


def test_paddles_float32_mean_is_not_held_against_it(compare):
    for size, finding in [(10**8, []), (100, [(0, "drift")])]:
        right = line(size=size, paddle=True)
        assert found(compare([right], [right.replace("mean=1.0", "mean=0.2")])) == finding


def test_nan_in_both_runs_is_no_parting_and_is_not_sound(compare):
    comparison = compare([line(), line("log", nan=2)], [line(), line("log", nan=2)])
    assert (comparison.first, comparison.ok) == (None, False)
    assert "both have NaN, first at record 2" in repr(comparison)
    assert compare(*[[line(nan=2, allowed=True)]] * 2).ok


def test_an_inserted_cast_that_overflows_is_the_first_place(compare):
    a = [line("add", 1e5), line("mul", 1e5)]
    b = [line("add", 1e5), line("aten._to_copy", dtype="fp16", inf=1), line("mul", inf=1)]
    comparison = compare(a, b)
    assert (comparison.first.op, comparison.first.a) == ("aten._to_copy", None)
    assert [row.index for row in comparison.unpaired] == [1]


def test_an_unpaired_record_may_carry_a_mask_along_but_not_make_a_nan(compare):
    mask = line("where", inf=5)
    assert compare([mask], [mask, line("cast", inf=5)]).ok
    assert found(compare([mask], [mask, line("sub", nan=5)])) == [(1, "non-finite")]


def test_casts_that_both_runs_make_are_compared(compare):
    assert found(compare([line(), line("cast")], [line(), line("cast", 2.0)])) == [(1, "drift")]


@pytest.mark.parametrize("kinds", [1, 2, 7, 500])
@pytest.mark.parametrize("seed", range(3))
def test_pairing_with_no_names_or_steps(compare, kinds, seed):
    rng, a, b, twins = random.Random(seed), [], [], 0
    for i in range(1500):
        op = f"op{rng.randrange(kinds) if seed else i % kinds}"
        peak, die = rng.lognormvariate(0, 2), rng.random()
        if die > 0.98:
            b.append(line("cast", peak, dtype="fp16", paddle=True))
        if not (700 <= i < 760 or die < 0.02):
            b.append(line(op, peak * (1 + die / 1e3), dtype="fp16", paddle=True))
            twins += 1
        a.append(line(op, peak, paddle=True))
    a.append(line("loss", 1.0, paddle=True))
    b.append(line("loss", 1.5, paddle=True))
    comparison = compare(a, b)
    assert [row.op for row in comparison.findings] == ["loss"]
    assert len(comparison.rows) - len(comparison.unpaired) == twins + 1
    assert [row.a.max for row in comparison.rows if row.a] == [
        float(x.split("max=")[1][:12]) for x in a
    ]
    assert sum(row.b is not None for row in comparison.rows) == len(b)


def test_a_long_drift_does_not_spoil_the_pairing_before_it(compare):
    rng, a, b = random.Random(0), [], []
    for i in range(6000):
        op, peak = ("scale", "sum", "scale")[i % 3], rng.lognormvariate(0, 2)
        a.append(line(op, peak, paddle=True))
        if rng.random() > 0.1 or 490 < i < 510:
            b.append(
                line(op, peak * (1 if i < 500 else rng.uniform(1.1, 2)), dtype="fp16", paddle=True)
            )
    assert compare(a, b).first.index == 500


def test_a_real_difference_does_not_pass_for_a_shift(compare):
    a, b = ([line("scale", start * 2.0**i) for i in range(40)] for start in (1, 2))
    assert len(compare(a, b).findings) == 40


def jax_calls(seed, dtype="fp32", noise=0.0, wrong=()):
    """Log ten calls of one program, each in an order of its own. `line` numbers the records."""
    program, rng, lines = random.Random(-1), random.Random(seed), []
    ops = [(program.choice(["mul", "add", "tanh"]), program.uniform(1, 3)) for _ in range(60)]
    for call in range(10):
        for i in sorted(range(60), key=lambda i: i + rng.uniform(0, 25)):
            (op, peak), number = ops[i], 60 * call + i
            peak *= (
                (1 + call / 200) * (1 + rng.uniform(-noise, noise)) * (9 if number in wrong else 1)
            )
            lines.append(line(op, peak, dtype=dtype, backend="jax", line=number))
    return lines


@pytest.mark.parametrize(("dtype", "noise"), [("fp32", 0), ("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("kept", [600, 400])
def test_jax_records_pair_in_any_order(compare, dtype, noise, kept):
    a = jax_calls(0)
    healthy = compare(a, jax_calls(1, dtype, noise)[:kept])
    assert (healthy.first, len(healthy.unpaired)) == (None, 600 - kept)
    faulty = compare(a, jax_calls(1, dtype, noise, wrong=[200])[:kept])
    assert [(row.b.lineno, row.index // 60) for row in faulty.findings] == [(200, 3)]
    parted = compare(a, jax_calls(1, dtype, noise, wrong=range(180, 600))[:kept])
    assert 180 <= parted.first.index < 200
    assert len(parted.findings) >= 0.95 * (kept - 180)


def test_a_real_difference_in_jax_does_not_pass_for_another_order(compare):
    a, b = ([line("mul", start * 2.0**i, backend="jax") for i in range(40)] for start in (1, 2))
    assert compare(a, b).first.index == 0


def test_steps_pair_with_their_own(compare):
    a = [line(peak=1.0 + step, step=step) for step in range(6)]
    comparison = compare(a, [a[3], line(peak=9.0, step=4)])
    assert (comparison.first.step, [row.step for row in comparison.unpaired]) == (4, [0, 1, 2, 5])


def test_a_named_tensor_of_another_size_is_a_finding(compare):
    a, b = ([line("", name="x"), line("", name="y", size=size)] for size in (50, 60))
    first = compare(a, b).first
    assert (first.name, first.finding) == ("y", "shape")
    assert first.reason == "a has 50 values, and b has 60"
    assert compare([*a, b[1]], b).ok


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ([line(rank=0), line(rank=1)], [line(rank=0)], "no record of rank 1 in"),
        ([line(), *[line("add")] * 2], [line(), *[line("sub")] * 2], "under half of either log"),
    ],
)
def test_runs_that_were_hardly_compared_are_not_sound(tmp_path, a, b, cause):
    paths = write_log(tmp_path / "a", a), write_log(tmp_path / "b", b)
    for x, y in (paths, paths[::-1]):
        done = arraycheck("compare", x, y)
        assert (done.status, ac.compare(x, y).ok) == (2, False)
        assert done.out.startswith("Not all could be compared")
        assert cause in done.err


def test_a_torn_overflow_is_a_lost_finding(tmp_path):
    log = write_log(tmp_path / "a", [line(), line(peak=1e6, overflows="float16")[:-4]])
    assert arraycheck("report", log).status == 2


def test_no_cell_is_a_formula_where_semicolons_split_them(tmp_path):
    log = write_log(tmp_path / "a", [line(name="x%3B%3D1+1%3B%20@y%3Bz")])
    arraycheck("report", log, "--csv", tmp_path / "rows.csv")
    assert "x;'=1+1;' @y;z," in (tmp_path / "rows.csv").read_text("utf-8")


def test_named_tensors_pair_in_any_order(compare):
    a = [line("", 1.0 + i, name=f"w{i}") for i in range(5)]
    comparison = compare(a, [line("", 9.0, name="w4"), *a[3::-1]])
    assert ([row.name for row in comparison.findings], len(comparison.unpaired)) == (["w4"], 0)


def test_the_first_place_of_several_ranks_is_the_earliest(tmp_path):
    for rank in range(3):
        for run, bad in [("a", {}), ("b", {0: (3, 0), 1: (1, 2), 2: (1, 1)})]:
            lines = [
                line(
                    f"op{i}", 1.0 + rank, step=step, rank=rank, nan=int(bad.get(rank) == (step, i))
                )
                for step in range(4)
                for i in range(3)
            ]
            write_log(tmp_path / run, lines, f"worker_cpu.rank{rank}")
    comparison = ac.compare(tmp_path / "a", tmp_path / "b")
    assert [(row.step, row.rank) for row in comparison.findings] == [(1, 2), (1, 1), (3, 0)]
    assert "op1, step 1, rank 2" in arraycheck("report", tmp_path / "b").out.splitlines()[1]
    (tmp_path / "b" / "worker_cpu.rank1").unlink()
    assert {row.rank for row in ac.compare(tmp_path / "a", tmp_path / "b").unpaired} == {1}


def test_paddles_ranks_are_told_by_a_launchers_prefix(compare):
    def run(order):
        counts = {0: iter(range(9)), 1: iter(range(9))}
        return [
            f"[rank{rank}]: {line(peak=1.0 + rank + 2 * next(counts[rank]), paddle=True)}"
            for rank in order
        ]

    comparison = compare(run([0, 1, 0, 1, 0, 1]), run([1, 1, 0, 1, 0, 0]))
    assert (comparison.ok, len(comparison.rows)) == (True, 6)


def test_a_run_on_the_cpu_against_one_on_a_gpu(tmp_path):
    write_log(tmp_path / "a", [line("rand"), line("mul"), line("sum")])
    write_log(
        tmp_path / "b",
        [line(op, p, device="gpu:0") for op, p in [("mul", 1), ("sum", 2)]],
        "worker_gpu.0",
    )
    assert found(ac.compare(tmp_path / "a", tmp_path / "b")) == [(2, "drift")]
    write_log(tmp_path / "b", [line("rand")])
    comparison = ac.compare(tmp_path / "a", tmp_path / "b")
    assert (found(comparison), len(comparison.unpaired)) == ([(2, "drift")], 0)


def test_our_log_against_paddles(tmp_path):
    x = np.array([0, 1, -2], np.float32)
    with ac.options(level="all", output_dir=tmp_path / "ours"):
        ac.check(x, "x", op="scale")
    theirs = "[PRECISION] in [device=cpu, op=scale, tensor=, dtype=fp32], numel=3, num_zero=1, "
    write_log(
        tmp_path / "theirs", [f"{theirs}max=1.000000e+00, min=-2.000000e+00, mean=-3.333333e-01"]
    )
    comparison = ac.compare(tmp_path / "ours", tmp_path / "theirs")
    assert (comparison.ok, len(comparison.rows)) == (True, 1)


@pytest.mark.parametrize("paddle", [False, True])
def test_a_loss_scale_bears_on_gradients(compare, paddle):
    def run(scale):
        back = {"paddle": True} if paddle else {"phase": "backward"}
        return [
            line("matmul", 3.0, paddle=paddle),
            line("scale", 2.0 * scale, size=1, paddle=paddle),
            line("scale_grad", 1.0, size=1, **back),
            line("matmul_grad", 1e-3 * scale, **back),
        ]

    assert compare(run(1), run(1024), loss_scale=1024).ok
    assert found(compare(run(1), run(1024))) == [(1, "drift"), (3, "drift")]
    assert found(compare(run(1), run(1), loss_scale=1024)) == [(3, "drift")]
    with pytest.warns(RuntimeWarning, match="the loss scale is unused"):
        compare(run(1)[:1], run(1)[:1], loss_scale=8)


def test_a_log_from_a_console_compares_as_the_clean_one(tmp_path):
    lines = (FP16 / "worker_cpu").read_text().splitlines()
    text = "".join(
        f"epoch 1\r\n[rank0]: 12:00 \x1b[31m{line}\x1b(B\x1b[m\x1b[?25h\r\n" for line in lines
    )
    (tmp_path / "out.txt").write_bytes(gzip.compress(text.encode("utf-16")))
    assert arraycheck("compare", FP32, tmp_path / "out.txt") == arraycheck("compare", FP32, FP16)


def test_what_cannot_be_compared(tmp_path):
    write_log(tmp_path / "empty", [])
    write_log(tmp_path / "other", [line("conv")])
    write_log(
        tmp_path / "torn", [*(FP32 / "worker_cpu").read_text().splitlines(), line(nan=1)[:40]]
    )
    np.save(tmp_path / "x.npy", [1.0])
    for name, cause in [
        ("absent", "does not exist"),
        ("empty", "has no records"),
        ("other", "nothing was compared"),
        ("torn", "has lost 1 finding"),
        ("x.npy", "compare two logs, or two checkpoints"),
    ]:
        done = arraycheck("compare", FP32, tmp_path / name)
        assert (done.status, cause in done.err) == (2, True), done
    assert "must be positive" in arraycheck("compare", FP32, FP16, "--loss-scale", "0").err
