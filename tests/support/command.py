"""Running the command in this process, and making what it reads."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from arraycheck.cli.main import main
from arraycheck.logs.alerts import LoggedAlert, write_alert

DATA = Path(__file__).parents[1] / "data"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return [json.loads(line, parse_constant=refuse) for line in self.out.splitlines()]


def arraycheck(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return Done(status, out.getvalue(), err.getvalue())


def scanned(*arguments):
    """Return the status of a scan, and its objects by name."""
    done = arraycheck("scan", "--json", *arguments)
    return done.status, {row["name"]: row for row in done.objects}


def line(op="mul", peak=1.0, *, name="", dtype="fp32", size=100, zeros=0, nan=0, inf=0, **more):
    """Write a log line of ours or, with ``paddle=True``, of Paddle's."""
    device, is_paddles = more.pop("device", "cpu"), more.pop("paddle", False)
    low, allowed = more.pop("low", -peak / 2), more.pop("allowed", False)
    counts = f" num_nan={nan}, num_inf={inf}," if nan or inf else ""
    text = (
        f"[PRECISION]{' [ERROR]' if counts and not allowed else ''} in [device={device}, op={op}, "
        f"tensor={name}, dtype={dtype}], numel={size},{counts} num_zero={zeros}, "
        f"max={peak:e}, min={low:e}, mean={peak / 10:e}"
    )
    if is_paddles:
        return text
    fields = {"norm": f"{peak * size**0.5 / 4:e}", "step": 0, "phase": "forward", **more}
    return ", ".join([text, *(f"{key}={value}" for key, value in fields.items()), "format=1"])


def alert(kind, step, name="fc", message="it went wrong", rank=None):
    return write_alert(LoggedAlert(kind, step, name, rank, message))


def write_log(directory, lines, file="worker_cpu"):
    directory.mkdir(exist_ok=True)
    (directory / file).write_text("".join(f"{text}\n" for text in lines))
    return directory
