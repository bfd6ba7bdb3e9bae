"""Standard output and error: colour and progress on a terminal, plain text anywhere else."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from ..core.formatting import printable

SOUND, FINDINGS, COULD_NOT_CHECK = 0, 1, 2  # exit statuses
EXCLUDE_HINT = "a file or a tensor that need not be read can be left out with --exclude"
_COLOURS = {SOUND: "32", FINDINGS: "31", COULD_NOT_CHECK: "33"}


def print_problem(problem: str, kind: str = "error") -> None:
    """Write one line to standard error."""
    print(f"arraycheck: {kind}: {printable(problem)}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    """Print lines. A reader that leaves early, as ``head`` does, does not change the status."""
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def coloured(line: str, status: int) -> str:
    """Colour a line as the status that it stands for."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return line
    return f"\x1b[{_COLOURS[status]}m{line}\x1b[0m"


@contextlib.contextmanager
def progress(total_bytes: int) -> Iterator[Callable[[float], object]]:
    """Show a progress bar on a terminal. Give a function that advances it by some bytes."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total_bytes, desc="scanning", unit="B", unit_scale=True, leave=False) as bar:
        yield lambda done: bar.update(min(done, total_bytes - bar.n))
