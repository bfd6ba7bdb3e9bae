"""A log that lacks part of its run is never called sound, and the verdict says how far it goes."""

import numpy as np
import pytest

import arraycheck as ac

from support.command import alert, arraycheck, line, write_log

LINES = [line(step=step) for step in range(3)]
TEXT = "".join(f"{text}\n" for text in LINES)
LATER = line(step=3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT + LATER[:90], "line 4: skipped a damaged line (it ends before its min) at step 2"),
        (TEXT + "[PRECI\n", "cut short"),
        (TEXT + "[ARRAYCH", "cut short"),
        (TEXT + "[ARRAYCHECK] log full (max_log_bytes): dro", "not one whole alert or notice"),
        (TEXT + alert("spike", 3)[:-4], "not one whole alert"),
        (TEXT + alert("spike", "x"), "step is 'x'"),
        (LATER[30:] + "\n" + TEXT, "its start is missing"),
        (TEXT + "\0" * 4096, "zero bytes"),
        (TEXT.encode("utf-16") + f"{line(nan=1)}\n".encode(), "another encoding"),
    ],
    ids=range(9),
)
def test_a_damaged_log(tmp_path, content, cause):
    log, whole = tmp_path / "log", write_log(tmp_path / "whole", LINES)
    log.write_bytes(content if isinstance(content, bytes) else content.encode())
    for arguments in [("report", log), ("compare", whole, log), ("compare", log, whole)]:
        done = arraycheck(*arguments)
        assert (done.status, cause in done.err) == (2, True), done
        assert "records of steps 0 to 2" in done.out.splitlines()[0]
        assert not any(claim in done.out for claim in ("agree", "match", "No findings"))
    with pytest.warns(RuntimeWarning, match="damaged line"):
        assert not ac.compare(whole, log).ok


def test_logs_that_were_capped_before_the_runs_parted(tmp_path):
    for side, late in [("a", 1.0), ("b", 1000.0)]:
        with ac.options(level="all", output_dir=tmp_path / side, max_log_bytes=3000):
            for step in range(40):
                ac.step(to=step)
                ac.check(np.full(3, late if step > 20 else 1.0), "x")
    kept = (tmp_path / "a" / "worker_cpu").read_text().count("[PRECISION]")
    done = arraycheck("compare", tmp_path / "a", tmp_path / "b")
    assert (done.status, done.out.splitlines()[0]) == (
        2,
        f"Not all could be compared. No difference was seen in {kept} paired records of steps 0 "
        f"to {kept - 1}",
    )
    assert f"was full at step {kept - 1}: it dropped {40 - kept} lines" in done.err
    assert arraycheck("report", tmp_path / "a").status == 2


def test_a_finding_stands_but_may_not_be_the_first(tmp_path):
    whole = write_log(tmp_path / "a", [*LINES, LATER])
    torn = write_log(tmp_path / "b", [*LINES[:2], LINES[2][:50], line(step=3, nan=1)])
    for arguments in [("report", torn), ("compare", whole, torn)]:
        done = arraycheck(*arguments)
        assert (done.status, "there may have been an earlier finding" in done.out) == (1, True)


def test_one_empty_file_among_the_ranks(tmp_path):
    write_log(tmp_path, LINES, "worker_cpu.rank0")
    assert arraycheck("report", write_log(tmp_path, [], "worker_cpu.rank1")).status == 2


def test_a_finding_that_powershell_appended_is_read(tmp_path):
    (tmp_path / "log").write_bytes(TEXT.encode() + f"{line(nan=1)}\r\n".encode("utf-16-le"))
    done = arraycheck("report", tmp_path / "log")
    assert (done.status, done.err, "record 4 of 4" in done.out) == (1, "", True)


@pytest.mark.parametrize(
    ("whole", "kept", "says"),
    [
        ([*LINES, LATER], 3, "ends at step 2, and"),
        ([line(f"op{i}", paddle=True) for i in range(40)], 30, "has 10 more records after that"),
    ],
)
def test_a_run_that_was_killed_between_two_lines(tmp_path, whole, kept, says):
    paths = write_log(tmp_path / "long", whole), write_log(tmp_path / "short", whole[:kept])
    for a, b in (paths, paths[::-1]):
        done = arraycheck("compare", a, b)
        assert (done.status, ac.compare(a, b).ok) == (2, False)
        assert f"{paths[1]} ends" in done.err
        assert says in done.err


def test_one_rank_that_was_killed(tmp_path):
    for side in "ab":
        for rank in range(2):
            steps = range(2 if (side, rank) == ("b", 1) else 4)
            write_log(tmp_path / side, [line(step=s, rank=rank) for s in steps], f"worker_{rank}")
    done = arraycheck("compare", tmp_path / "a", tmp_path / "b")
    assert (done.status, "ends at step 1 on rank 1" in done.err) == (2, True)


def test_a_few_more_operations_in_the_last_step_are_no_early_end(tmp_path):
    scaled = [*LINES, line("_amp_update_scale_", step=2), *[line("cast", step=2)] * 20]
    assert ac.compare(write_log(tmp_path / "a", LINES), write_log(tmp_path / "b", scaled)).ok
