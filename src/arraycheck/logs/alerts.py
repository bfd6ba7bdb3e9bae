"""The log line of a monitor's alert. docs/formats.md describes it.

An alert is about a run and not about an array, so it has a tag of its own. Readers of the
``[PRECISION]`` lines, Paddle's among them, pass over it.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from .format import FORMAT, NON_FINITE, before_version

ALERT_TAG = "[ARRAYCHECK] alert "
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class LoggedAlert(NamedTuple):
    """What a log keeps of an `Alert`."""

    kind: str
    step: int
    name: str | None
    rank: int | None
    message: str

    @property
    def is_finding(self) -> bool:
        """Whether the run has failed. The other kinds of alert are warnings that it may."""
        return self.kind == NON_FINITE


def write_alert(alert: LoggedAlert) -> str:
    """Return the line, with no newline."""
    # With no comma, equals sign or bracket left, a message cannot pass for a field or a record.
    words = [
        f"{key}={quote(str(value), safe=' /.:@#()+<>*;', errors='surrogatepass')}"
        for key, value in alert._asdict().items()
        if value is not None
    ]
    return f"{ALERT_TAG}{', '.join(words)}, format={FORMAT}"


def read_alert(line: str) -> LoggedAlert:
    """Parse a line that holds `ALERT_TAG`. Raise ValueError if it is damaged."""
    fields = before_version(line.partition(ALERT_TAG)[2])
    if fields is None:
        msg = "it is not one whole alert"
        raise ValueError(msg)
    pairs = (word.partition("=") for word in fields.split(", "))
    words = {key: unquote(value, errors="surrogatepass") for key, _, value in pairs}
    if missing := [key for key in ("kind", "step", "message") if key not in words]:
        msg = f"the alert has no {missing[0]}"
        raise ValueError(msg)
    for key in ("step", "rank"):
        if not _INTEGER.fullmatch(words.get(key, "0")):
            msg = f"the alert's {key} is {words[key][:40]!r}, which is no integer"
            raise ValueError(msg)
    rank = int(words["rank"]) if "rank" in words else None
    return LoggedAlert(words["kind"], int(words["step"]), words.get("name"), rank, words["message"])
