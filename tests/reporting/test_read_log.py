"""Reading logs: ours, Paddle's, and either as it arrives from elsewhere."""

import gzip
import math
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import arraycheck as ac

DATA = Path(__file__).parents[1] / "data"
LOG = (DATA / "format1" / "worker_cpu").read_text()


def test_log_format_1_keeps_opening():
    sound, large, bad = ac.read_log(DATA / "format1")
    assert (sound.name, sound.op, sound.finding, sound.ok) == ("a b", "scale", None, True)
    assert (sound.dtype, sound.shape, sound.min, sound.num_zero) == ("bfloat16", (2, 2), -3, 1)
    assert (large.finding, large.target, large.max) == ("overflow", "float16", 1e300)
    assert (bad.num_nan, bad.num_neginf, bad.first_bad, bad.format) == (1, 1, (0, 1), 1)
    assert (bad.step, bad.rank, bad.phase) == (7, 2, "backward")
    assert (bad.filename, bad.lineno) == ("/home/me/my model.py", 12)


def test_paddles_own_logs():
    scaled, logged = ac.read_log(DATA / "paddle" / "worker_cpu")
    assert (scaled.op, scaled.name, scaled.dtype, scaled.size) == ("scale", None, "float32", 1024)
    assert (scaled.ok, scaled.num_zero, scaled.max) == (True, 490, 4.99278)
    assert (logged.num_nan, logged.num_inf, logged.min) == (284, 490, -math.inf)
    assert math.isnan(logged.mean)
    assert (logged.finding, logged.format, logged.step, logged.norm) == ("non-finite", *[None] * 3)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.rstrip().encode(),
        lambda text: b"caf\xe9\n" + text.encode(),
        lambda text: "".join(
            f"loss 0.3\n[rank0]: 12:00:01 \x1b[31m{line}\x1b[0m \n" for line in text.splitlines()
        ).encode(),
        lambda text: text.replace("\n", "").encode(),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.encode("utf-16-le"),
        lambda text: b"epoch 1\n" + text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=[
        *("crlf", "bom", "utf-16", "gzip", "no last newline", "latin-1", "console"),
        *("on one line", "no-break spaces", "utf-16 with no mark", "utf-16 appended"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, encode):
    (tmp_path / "log").write_bytes(encode(LOG))
    assert ac.read_log(tmp_path / "log") == ac.read_log(DATA / "format1")


@pytest.mark.parametrize(
    "after", [" loss 0.3", "Epoch 2, step=99, max=5", '\\n","stream":"stdout"}', " |", "\t[INFO] x"]
)
@pytest.mark.parametrize("source", ["format1", "paddle"])
def test_a_line_with_text_after_it_is_read(tmp_path, source, after):
    text = (DATA / source / "worker_cpu").read_text()
    (tmp_path / "log").write_text(text.replace("\n", f"{after}\n"))
    assert repr(ac.read_log(tmp_path / "log")) == repr(ac.read_log(DATA / source))


def test_digits_after_a_line_never_change_a_value(tmp_path):
    (tmp_path / "log").write_text(LOG.replace("\n", "2031-05-04 12:00 saved\n"))
    assert ac.read_log(tmp_path / "log") == ac.read_log(DATA / "format1")
    first = (DATA / "paddle" / "worker_cpu").read_text().splitlines()[0]
    (tmp_path / "log").write_text(f"{first}2031-05-04 12:00 saved\n")
    with pytest.warns(RuntimeWarning, match="its mean is"):
        assert ac.read_log(tmp_path / "log") == []


@pytest.mark.parametrize("source", ["format1", "paddle"])
def test_a_line_cut_anywhere_is_a_warning_and_never_a_wrong_record(tmp_path, source):
    *first, last = (DATA / source / "worker_cpu").read_text().splitlines()
    for length in range(1, len(last)):
        (tmp_path / "log").write_text("\n".join([*first, last[:length]]))
        with warnings.catch_warnings(record=True, action="always") as caught:
            records = ac.read_log(tmp_path / "log")
        if len(records) > len(first):
            # Cut right after `mean`, one of our lines is a whole one of Paddle's.
            assert last[length:].startswith(", norm=")
        else:
            assert f"line {len(first) + 1}: skipped a damaged line" in str(caught[0].message)


def test_files_are_read_in_the_order_of_their_ranks(tmp_path):
    for rank in (10, 2):
        (tmp_path / f"worker_cpu.rank{rank}").write_text(LOG.replace("rank=2", f"rank={rank}"))
    (tmp_path / "notes.txt").write_text("not a log")
    assert [r.rank for r in ac.read_log(tmp_path)] == [2] * 3 + [10] * 3


def test_what_is_no_log_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no log in it"):
        ac.read_log(tmp_path)
    (tmp_path / "worker_cpu").touch()
    with pytest.warns(RuntimeWarning, match="is empty"):
        assert ac.read_log(tmp_path) == []
    for content, cause in [
        (b"epoch 1\n", "no line of it holds"),
        (b"x" * 2**21, "line 1 has over 1,048,576 characters"),
        (gzip.compress(LOG.encode())[:-20], "damaged gzip"),
        (LOG.replace("format=1", "format=2").encode(), "line 1: .* needs a newer arraycheck"),
    ]:
        (tmp_path / "log").write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ac.read_log(tmp_path / "log")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_damage_gives_records_or_a_value_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(1000):
        data = bytearray(LOG.encode())
        for _ in range(3):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(9)] = bytes(rng.choices(b"=,[] %x:9\n\xff", k=2))
        (tmp_path / "log").write_bytes(data)
        try:
            outcomes.add(len(ac.read_log(tmp_path / "log")))
        except ValueError:
            outcomes.add("refused")
    assert outcomes >= {0, 1, 2, 3}


@pytest.mark.needs("paddle")
def test_paddle_counts_what_we_count(tmp_path):
    from support.process import run_python

    x = np.random.default_rng(0).integers(-3, 4, (32, 32)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    run_python(
        """
        import sys, numpy as np, paddle
        from paddle.amp import debugging
        x = paddle.to_tensor(np.load(sys.argv[1] + "/x.npy"))
        debugging.enable_tensor_checker(debugging.TensorCheckerConfig(
            True, debugging.DebugMode.CHECK_ALL, output_dir=sys.argv[1] + "/paddle"))
        paddle.log(x)
        """,
        tmp_path,
    )
    with np.errstate(all="ignore"), ac.options(level="all", output_dir=tmp_path / "ours"):
        ac.check(np.log(x), op="log")
    theirs, ours = (ac.read_log(tmp_path / name)[-1] for name in ("paddle", "ours"))
    for field in ("op", "device", "dtype", "size", "num_nan", "num_inf", "num_zero", "finding"):
        assert getattr(theirs, field) == getattr(ours, field)
    assert min(ours.num_nan, ours.num_inf, ours.num_zero) > 100


@pytest.mark.needs("paddle")
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # in Paddle's own code
def test_paddles_compare_accuracy_reads_our_logs(tmp_path, monkeypatch, capsys):
    import openpyxl
    from paddle.amp.debugging import compare_accuracy

    monkeypatch.setenv("RANK", "12345")
    for dtype in ("float32", "float16"):
        with np.errstate(all="ignore"), ac.options(level="all", output_dir=tmp_path / dtype):
            ac.check(np.array([0, 1, 70_000, 80_000]).astype(dtype), "a=b, None", op="scale")
    compare_accuracy(str(tmp_path / "float32"), str(tmp_path / "float16"), tmp_path / "out.xlsx")
    assert "Error parsing" not in capsys.readouterr().out
    _, header, row = openpyxl.load_workbook(tmp_path / "out.xlsx")["worker_cpu.rank12345"].values
    assert row[:6] == ("scale", "a%3Db%2C%20None#0", 4, "1", "fp32", "80000.000000")
    float16 = dict(zip(header[9:16], row[9:16], strict=True))
    assert (float16["dtype"], float16["num_inf"], float16["num_nan"]) == ("fp16", 2, 0)
    assert int(float16["num_zero"]) == 1
