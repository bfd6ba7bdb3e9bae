"""`arraycheck report`, and the files that it and `compare` write."""

import csv
import doctest
import random
import re
import shlex
import warnings
from pathlib import Path

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.logs import format
from arraycheck.logs.columns import Log

from support.command import DATA, arraycheck, line, write_log
from support.runs import page_data

HOSTILE = [
    "</script><script>alert(1)</script>",
    "=cmd|' /C calc'!A0",
    "@SUM(1)",
    "\x1b[2J\r\n-1",
    "$é",
]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_summary(tmp_path):
    records = [
        line("mul", step=3, rank=1),
        line("exp", 1e6, step=3, rank=1, overflows="float16"),
        line("log", name="h", dtype="fp16", nan=2, step=4, rank=1, file="net.py", line=7),
        line("log", inf=1, step=4, rank=1),
        line("mask", inf=1, allowed=True, step=4, rank=1),
    ]
    done = arraycheck("report", write_log(tmp_path, records))
    assert (done.status, done.err) == (1, "")
    assert [re.sub(" +", " ", text) for text in done.out.splitlines()] == [
        "First finding at record 2 of 5: overflow",
        " exp, step 3, rank 1",
        " float32 values reach 1e+06, and float16 ends at 65504",
        " the first NaN or Inf is at record 3, log, tensor h, step 4, rank 1, at net.py:7",
        "5 records, steps 3 to 4, 3 findings, 1 with NaN or Inf that was allowed",
        *("", "Findings by operation", "operation non-finite overflow", "log 2 0", "exp 0 1"),
        *("", "Calls by operation and dtype", "operation float16 float32"),
        *("log 1 1", "mul 0 1", "exp 0 1", "mask 0 1"),
    ]


@pytest.mark.parametrize(
    ("text", "status", "says"),
    [
        (f"{line()}\n", 0, r"\A\Z"),
        (f"{line()}\n{line()[:70]}", 2, "warning: .*line 2: skipped a damaged line"),
        (f"{line()}\n{line(paddle=True)}", 2, "warning: .*line 2: .*cut short"),
        (f"{line()}\n12:00 [PRECIS", 2, "warning: .*line 2: .*cut short"),
        (f"{line()}\n{line(nan=1)[:70]}", 2, "warning: .*line 2"),
        (
            f"{line()}\n[ARRAYCHECK] log full (x): dropped_lines=9, dropped_findings=1\n",
            2,
            "was full",
        ),
        ("", 2, "has no records"),
        (line()[:70], 2, "has no records.*line 1"),
        ("epoch 1: loss 0.3\n", 2, "is not a log"),
    ],
    ids=range(9),
)
def test_a_log_with_lines_missing(tmp_path, text, status, says):
    (tmp_path / "worker_cpu").write_text(text)
    done = arraycheck("report", tmp_path)
    assert done.status == status
    assert re.search(says, done.err)
    assert ("No findings" in done.out) == (status == 0)


def test_the_quick_reading_of_a_line_is_the_general_one(tmp_path):
    rng = random.Random(0)
    texts = "".join(
        (DATA / d / "worker_cpu").read_text() for d in ("format1", "paddle")
    ).splitlines(True)
    whole = []
    for _ in range(3000):
        text = rng.choice(texts)
        for _ in range(rng.randrange(3)):
            at = rng.randrange(12, len(text) - 1)
            text = (
                text[:at] + rng.choice([*"=,[] %x:9é-", "%FF", ""]) + text[at + rng.randrange(4) :]
            )
        outcomes = []
        for split in (format.split_line, format._split_any_line):
            try:
                outcomes.append(repr(format.record_of(split(text))))
            except ValueError:
                outcomes.append(None)
        assert outcomes[0] == outcomes[1], text
        whole += [text.rstrip()] * bool(outcomes[0])
    assert 1000 < len(whole) < 2500
    log = Log(write_log(tmp_path, whole))
    assert repr(log.records(np.arange(len(log)))) == repr(ac.read_log(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        assert arraycheck("compare", tmp_path, tmp_path, "--html", tmp_path / "x.html").status == 1


def test_csv_has_every_row(tmp_path):
    arraycheck("report", DATA / "format1", "--csv", tmp_path / "new" / "run.csv")
    first, _, last = read_csv(tmp_path / "new" / "run.csv")
    assert list(first) == list(ac.Record.__slots__)
    assert (first["name"], first["min"], first["shape"], first["dump"]) == (
        "a b",
        "-3.0",
        "[2, 2]",
        "",
    )
    assert (last["finding"], last["num_nan"]) == ("non-finite", "1")
    arraycheck("compare", DATA / "paddle-fp32", DATA / "paddle-fp16", "--csv", tmp_path / "c.csv")
    rows = read_csv(tmp_path / "c.csv")
    assert (len(rows), rows[2]["finding"], rows[2]["b.num_inf"]) == (12, "non-finite", "3")


def test_names_stay_text(tmp_path):
    run, files = tmp_path / "<i>run", ["--html", tmp_path / "x.html", "--csv", tmp_path / "x.csv"]
    with ac.options(level="all", output_dir=run):
        for name in HOSTILE:
            ac.check([np.nan], name, op=name)
    ac.dump(dict.fromkeys(HOSTILE, 1.0), tmp_path / "a.safetensors")
    ac.dump(dict.fromkeys(HOSTILE, 2.0), tmp_path / "b.safetensors")
    checkpoints = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    for arguments in [("report", run), ("compare", run, run), ("compare", *checkpoints)]:
        done = arraycheck(*arguments, *files)
        assert done.status == 1
        assert all(text.isprintable() for text in done.out.split("\n"))
        shown = [*HOSTILE[:3], r"\x1b[2J\r\n-1", HOSTILE[4]]
        assert page_data(tmp_path / "x.html")["columns"]["name"] == shown
        markup = (tmp_path / "x.html").read_text()
        assert (markup.count("<script"), markup.count("<i>")) == (2, 0)
        cells = [row["name"] for row in read_csv(tmp_path / "x.csv")]
        assert cells == [shown[0], f"'{shown[1]}", f"'{shown[2]}", *shown[3:]]


def test_an_output_never_replaces_an_input(tmp_path):
    write_log(tmp_path, [line()])
    for run in (tmp_path, tmp_path / "worker_cpu"):
        done = arraycheck("report", run, "--csv", tmp_path / "worker_cpu")
        assert (done.status, "overwritten" in done.err) == (2, True)
    assert len(ac.read_log(tmp_path)) == 1
    done = arraycheck("report", tmp_path, "--html", tmp_path / "worker_cpu" / "x.html")
    assert (done.status, "worker_cpu" in done.err) == (2, True)


DOCS = Path(__file__).parents[2] / "docs"
SHELL_PAGES = [page for page in sorted(DOCS.rglob("*.md")) if "```console" in page.read_text()]


@pytest.mark.parametrize("name", [page.relative_to(DOCS).as_posix() for page in SHELL_PAGES])
def test_the_shell_examples_in_the_docs(tmp_path, monkeypatch, name):
    """A page's Python examples make the files, and each command prints what the page says."""
    monkeypatch.chdir(tmp_path)
    text = (DOCS / name).read_text()
    python = "\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL))
    doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(python, {}, name, None, 0))
    console = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    examples = re.findall(r"^\$ arraycheck (.*)\n((?:[^$].*\n|\n)*)", console, re.MULTILINE)
    assert len(examples) == console.count("$ ") > 0
    for command, output in examples:
        done = arraycheck(*shlex.split(command))
        assert done.status != 2, done.err
        assert doctest.OutputChecker().check_output(output, done.out, doctest.ELLIPSIS), done.out
