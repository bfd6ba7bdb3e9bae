"""The log line of a monitor's alert. docs/formats.md describes it.

An alert is about a run and not about an array, so it has a tag of its own. Readers of the
``[PRECISION]`` lines, Paddle's among them, pass over it.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from .format import FORMAT, NewerFormatError

ALERT_TAG = "[ARRAYCHECK] alert "
_FIELDS = re.compile(r"(?P<fields>kind=.*?), format=(?P<format>[0-9]{1,9})\b")


class LoggedAlert(NamedTuple):
    """What a log keeps of an `Alert`."""

    kind: str
    step: int
    name: str | None
    rank: int | None
    message: str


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
    found = _FIELDS.match(line.partition(ALERT_TAG)[2])
    if found is None:
        msg = "it is not one whole alert"
        raise ValueError(msg)
    if int(found["format"]) > FORMAT:
        msg = f"it has log format {found['format']}, which needs a newer arraycheck"
        raise NewerFormatError(msg)
    pairs = (word.partition("=") for word in found["fields"].split(", "))
    words = {key: unquote(value, errors="surrogatepass") for key, _, value in pairs}
    if missing := [key for key in ("step", "message") if key not in words]:
        msg = f"the alert has no {missing[0]}"
        raise ValueError(msg)
    rank = int(words["rank"]) if "rank" in words else None
    return LoggedAlert(words["kind"], int(words["step"]), words.get("name"), rank, words["message"])
