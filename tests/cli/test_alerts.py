"""A monitor's alerts, in the log and in what `report` and `compare` say of it."""

import re

import pytest

import arraycheck as ac

from support.command import alert, arraycheck, line, write_log

RECORDS = [line("loss", step=step) for step in (0, 10)]
SPIKE, FAILURE = alert("spike", 7, "loss", "9 times the usual"), alert("non-finite", 12, rank=1)


def words(done):
    return [re.sub(" +", " ", text).strip() for text in done.out.splitlines()]


def test_read_log_returns_records_alone(tmp_path):
    assert [r.step for r in ac.read_log(write_log(tmp_path, [*RECORDS, SPIKE]))] == [0, 10]
    assert ac.read_log(write_log(tmp_path, [FAILURE])) == []


def test_a_warning_is_listed_and_is_no_finding(tmp_path):
    done = arraycheck("report", write_log(tmp_path, [*RECORDS, SPIKE]))
    assert (done.status, done.err) == (0, "")
    assert words(done)[:5] == [
        "No findings in 2 records, but the monitor gave 1 alert",
        "2 records, steps 0 to 10, 0 findings, 1 alert",
        *("", "step alert name message", "7 spike loss 9 times the usual"),
    ]
    assert arraycheck("report", write_log(tmp_path, [SPIKE])).status == 2


@pytest.mark.parametrize("records", [RECORDS, []], ids=["with records", "alone"])
def test_a_failure_is_a_finding(tmp_path, records):
    a, b = write_log(tmp_path / "a", RECORDS), write_log(tmp_path / "b", [*records, FAILURE, SPIKE])
    files = "--html", tmp_path / "x.html", "--csv", tmp_path / "x.csv"
    done = arraycheck("report", b, *files)
    assert done.status == 1
    assert words(done)[:2] == ["The monitor saw NaN or Inf", "tensor fc, step 12, rank 1"]
    for x, y, side in [(a, b, "b"), (b, a, "a"), (b, b, "a")]:
        done = arraycheck("compare", x, y, *files)
        assert (done.status, ac.compare(x, y).ok) == (1, False)
        assert words(done)[0] == f"The monitor of {side} saw NaN or Inf"
        assert f"{side} 12 1 non-finite fc it went wrong" in words(done)
        assert arraycheck("compare", x, y, "--json").objects[-1]["alert"] == "non-finite"


def test_runs_with_nothing_in_common_do_not_part_anywhere(tmp_path):
    a, b = write_log(tmp_path / "a", RECORDS), write_log(tmp_path / "b", [line(nan=1), SPIKE])
    done = arraycheck("compare", a, b)
    assert (done.status, words(done)[0]) == (2, "Nothing could be compared")
    assert ("b 7 spike loss 9 times the usual" in words(done), "no record of" in done.err) == (
        True,
        True,
    )


def test_a_failure_that_has_no_record_is_told_beside_other_findings(tmp_path):
    a = write_log(tmp_path / "a", RECORDS)
    b = write_log(tmp_path / "b", [RECORDS[0], line("loss", 2.0, step=10), FAILURE])
    assert words(arraycheck("compare", a, b))[0].endswith("drift; the monitor of b saw NaN or Inf")
    done = arraycheck("report", write_log(tmp_path, [FAILURE, line(nan=1, step=20)]))
    assert "the monitor first saw NaN or Inf: tensor fc, step 12" in done.out


def test_alerts_in_json_have_the_keys_of_the_other_lines(tmp_path):
    a, b = write_log(tmp_path / "a", RECORDS), write_log(tmp_path / "b", [FAILURE, *RECORDS, SPIKE])
    own = {"alert": "non-finite", "finding": "non-finite", "message": "it went wrong"}
    own |= {"name": "fc", "step": 12, "rank": 1}
    for arguments, more in [(("report", b), {}), (("compare", a, b), {"side": "b"})]:
        row, _, spike, failure = arraycheck(*arguments, "--json").objects
        assert failure == dict.fromkeys(row) | own | more
        assert (spike["alert"], spike["finding"], "alert" in row) == ("spike", None, False)


def test_warnings_do_not_crowd_out_the_failure(tmp_path):
    spikes = [alert("spike", step) for step in range(50)]
    for rank in range(2):  # each rank has logged the same alerts
        write_log(tmp_path, [*spikes, alert("non-finite", 50)], f"worker_cpu.rank{rank}")
    assert words(arraycheck("report", tmp_path))[-2:] == [
        "50 non-finite fc it went wrong",
        "... and 31 more; --json gives every alert",
    ]


def test_any_text_survives_a_console_and_stays_text(tmp_path):
    text = "[PRECISION] a=b, format=2\n\x1b[2J größe 5%"
    logged = f"[rank0] {alert('growth', 3, text, text)}Epoch 2{RECORDS[0]}"
    log = write_log(tmp_path, [logged])
    record, found = arraycheck("report", log, "--json").objects
    assert (record["op"], found["name"], found["message"]) == ("loss", text, text)
    assert all(shown.isprintable() for shown in arraycheck("report", log).out.split("\n"))


def test_a_torn_failure_is_a_lost_finding(tmp_path):
    done = arraycheck("report", write_log(tmp_path, [*RECORDS, FAILURE[:-5]]))
    assert (done.status, done.out.startswith("The log has lost 1 finding")) == (2, True)
