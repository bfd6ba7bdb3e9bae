"""The arguments, and the exit status. A subcommand's module is imported when it is run."""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..files import formats
from .terminal import COULD_NOT_CHECK, print_problem

_STATUS = "Exit status: 0 sound, 1 findings, 2 could not check."
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if options.command == "run":  # the streams, the exceptions and the status are the script's
        from .run import run

        return run(options)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status: int = importlib.import_module(f"{__package__}.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if error.filename is not None and error.strerror:
            print_problem(f"{os.fsdecode(error.filename)}: {error.strerror}")
        else:
            print_problem(str(error))
    except ValueError as error:
        print_problem(str(error))
    except MemoryError:
        print_problem("there is not enough memory")
    except Exception:  # a fault of ours; Python's own status for it, 1, would mean findings
        traceback.print_exc()
    else:
        return status
    return COULD_NOT_CHECK


def _path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current directory
        msg = "the path is empty"
        raise argparse.ArgumentTypeError(msg)
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arraycheck",
        description="Check that the numbers in scripts, checkpoints and logs are sound.",
        epilog=_STATUS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"arraycheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(
            name, help=summary, description=description, epilog=_STATUS, allow_abbrev=False
        )

    run = command("run", "run a script, and name the line that made a NaN or Inf that does harm")
    run.usage = "arraycheck run [--steps A:B] (SCRIPT | -m MODULE) [ARGS]"
    run.epilog = "Exit status: 1 at a finding, 2 if there is no such script, else the script's own."
    run.add_argument(
        "--steps", metavar="A:B", help="watch only these optimizer steps, from 0 and without B"
    )
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    run.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments"
    )

    scan = command("scan", "measure every tensor of some files")
    compare = command("compare", "find the first place where two runs part")
    report = command("report", "sum up the log of a run")
    command("doctor", "list libraries and devices, and test the kernel on each")

    scan.add_argument(
        "paths",
        nargs="+",
        type=_path,
        metavar="PATH",
        help=f"a directory, or a {formats.listed()} file",
    )
    scan.add_argument(
        "--fits", metavar="DTYPE", help="count what a cast to float16, float8_e4m3fn... would lose"
    )
    for flag, verb in [("--include", "read only"), ("--exclude", "leave out")]:
        text = f"{verb} the tensors whose name, or file's name, matches; as in '*.bias'; repeatable"
        scan.add_argument(flag, action="append", default=[], metavar="PATTERN", help=text)
    scan.add_argument(
        "--scheduler", metavar="ADDRESS", help="spread the files over this Dask cluster"
    )

    compare.add_argument("a", type=_path, metavar="A", help="the reference: a log or a checkpoint")
    compare.add_argument("b", type=_path, metavar="B", help="another of the same kind")
    compare.add_argument(
        "--loss-scale",
        type=float,
        default=1.0,
        metavar="SCALE",
        help="how many times larger the gradients of B are meant to be",
    )
    compare.add_argument(
        "--rtol", type=float, help="the relative difference to accept (default: by the dtypes)"
    )
    report.add_argument("run", type=_path, metavar="RUN", help="a log file or directory")

    for sub in (scan, compare):
        sub.add_argument("--dtype", help="the element type of raw files and of untyped arrays")
    for sub in (scan, compare, report):
        sub.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    for sub in (compare, report):
        sub.add_argument("--html", type=_path, metavar="FILE", help="write a self-contained page")
        sub.add_argument("--csv", type=_path, metavar="FILE", help="write every row as CSV")
    return parser
