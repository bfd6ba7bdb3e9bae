"""``arraycheck scan``."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..core.formatting import aligned, cells_of, count, printable
from ..core.stats import STATS_FIELDS
from ..files.discovery import FoundFile, Omission, find
from ..files.formats import raw
from ..files.opening import optional_library
from ..scanning.scan import Request, Scan, Scanned, scan_file
from .terminal import (
    COULD_NOT_CHECK,
    FINDINGS,
    SOUND,
    coloured,
    print_lines,
    print_problem,
    progress,
)

_FIT_FIELDS = (
    *("dtype", "scale", "num_overflow", "num_underflow", "num_subnormal", "num_nonfinite"),
    *("best_scale", "ok"),
)
_CONNECT_SECONDS = 10


def run(options: argparse.Namespace) -> int:
    """Scan the files, and print what is in them."""
    dtype = None if options.dtype is None else raw.dtype_given(options.dtype)
    request = Request(dtype, None, tuple(options.include), tuple(options.exclude))
    if options.fits is not None:
        from ..scanning.fits import Cast

        request = request._replace(cast=Cast(options.fits))
    scan = _scan(options.paths, request, options.scheduler)
    failures = [omission for omission in scan.omissions if omission.is_failure]
    passed_over = [omission for omission in scan.omissions if not omission.is_failure]
    if failures or not scan.tensors:
        status = COULD_NOT_CHECK
    elif all(tensor.ok for tensor in scan.tensors):
        status = SOUND
    else:
        status = FINDINGS

    if options.json:
        print_lines(_json_lines(scan.tensors, request))
        for omission in passed_over:
            print_problem(str(omission), "passed over")
    else:
        print_lines([*_table(scan.tensors, request), *(f"passed over {o}" for o in passed_over)])
    for failure in failures:
        print_problem(f"cannot read {failure}")
    if failures and scan.tensors:
        print_problem(
            "a file or a tensor that need not be read can be left out with --exclude", "note"
        )
    if not scan.tensors and not failures:
        cause = "no tensor matches the patterns" if scan.filtered else "found no tensors"
        print_problem(f"{cause}, so nothing was checked")
    if scan.tensors and not options.json:
        print_lines([coloured(_verdict(scan, request, len(failures)), status)])
    return status


def _scan(paths: list[Path], request: Request, scheduler: str | None) -> Scan:
    found, omissions = find(paths)
    # Whatever a pattern excludes is listed as such, and is no failure even if it is missing.
    omissions += [
        Omission(str(f.path), "", "", False) for f in found if request.excludes(str(f.path))
    ]
    omissions = [
        o._replace(cause="excluded", is_failure=False) if request.excludes(o.file) else o
        for o in omissions
    ]
    files = [f for f in found if not request.excludes(str(f.path))]
    sizes = [sum(map(_size, file.parts or [file.path])) for file in files]
    with progress(sum(sizes)) as advance:
        steps = [functools.partial(_advance, advance, size) for size in sizes]
        if scheduler is None:
            scans = [
                scan_file(file, request, step) for file, step in zip(files, steps, strict=True)
            ]
        else:
            scans = _on_cluster(scheduler, files, request, steps)
    return Scan(
        [tensor for scan in scans for tensor in scan.tensors],
        [*omissions, *(omission for scan in scans for omission in scan.omissions)],
        sum(scan.filtered for scan in scans),
    )


def _advance(advance: Callable[[float], object], size: int, fraction: float) -> None:
    advance(size * fraction)


def _size(path: Path) -> int:
    """Return what a file counts for in the progress bar."""
    try:
        files = path.rglob("*") if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files)
    except OSError:  # reading the file will report this
        return 0


def _on_cluster(
    address: str, files: list[FoundFile], request: Request, steps: Sequence[Callable[[float], None]]
) -> list[Scan]:
    """Scan each file in a task of a Dask cluster, whose workers must see the same file system."""
    distributed = optional_library("distributed", "--scheduler", "dask")
    scans: dict[int, Scan] = {}
    with distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False) as client:
        if not client.nthreads():
            print_problem(
                f"the cluster at {address} has no workers yet; waiting for one", "warning"
            )
        # A worker has another working directory. The user's own paths are put back below.
        absolute = [file._replace(path=file.path.absolute()) for file in files]
        futures = {
            client.submit(scan_file, f, request, pure=False): n for n, f in enumerate(absolute)
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            number = futures[future]
            file = str(files[number].path)
            try:
                scan = future.result()
            except Exception as error:  # a worker died, or lacks arraycheck
                scan = Scan([], [Omission(file, "", f"the cluster failed on it: {error!r}", True)])
            scans[number] = scan._replace(
                tensors=[tensor._replace(file=file) for tensor in scan.tensors],
                omissions=[omission._replace(file=file) for omission in scan.omissions],
            )
            steps[number](1.0)
    return [scans[number] for number in range(len(files))]


def _json_lines(tensors: list[Scanned], request: Request) -> list[str]:
    from .exports import json_lines

    columns: dict[str, Any] = {"file": [tensor.file for tensor in tensors]}
    columns |= {name: [getattr(tensor.stats, name) for tensor in tensors] for name in STATS_FIELDS}
    if request.cast is not None:
        columns["fit"] = {
            name: [getattr(t.fit, name, None) for t in tensors] for name in _FIT_FIELDS
        }
    return json_lines(columns)


def _table(tensors: list[Scanned], request: Request) -> Iterator[str]:
    """Yield the table's lines: tensors with NaN or Inf first, then those that do not fit."""
    if not tensors:
        return
    ordered = sorted(tensors, key=lambda tensor: (tensor.stats.ok, tensor.ok))
    files = {tensor.file for tensor in tensors}
    prefix_length = len(os.path.commonprefix(list(files)).rpartition(os.sep)[0])  # noqa: RUF071
    header = ["file", "tensor", "array", "status", "min", "max", "mean", "norm", "zeros"]
    if request.cast is not None:
        header += ["overflow", "to zero", "subnormal", "best scale"]
    rows = [header]
    for file, stats, fit in ordered:
        name, array, _, status, *figures = cells_of(stats.name or "", stats)
        if stats.ok and fit is not None and not fit.ok:
            status = "overflows" if fit.num_overflow else "underflows"
        short_file = file[prefix_length:].lstrip(os.sep) if prefix_length else file
        rows.append([printable(short_file), name, array, status, *figures])
        if fit is not None:
            from ..scanning.fits import power_of_two

            counts = (fit.num_overflow, fit.num_underflow, fit.num_subnormal)
            rows[-1] += [*(f"{n:,}" for n in counts), power_of_two(fit.best_scale)]
        elif request.cast is not None:
            rows[-1] += ["-"] * 4
    hidden = None
    if not any(tensor.stats.name for tensor in tensors):
        hidden = header.index("tensor")
    elif len(files) == 1:
        hidden = header.index("file")
    rows = [[cell for i, cell in enumerate(row) if i != hidden] for row in rows]
    head, *lines = aligned(rows, range(4 if hidden is None else 3))
    yield head
    for tensor, line in zip(ordered, lines, strict=True):
        yield line if tensor.ok else coloured(line, FINDINGS)


def _verdict(scan: Scan, request: Request, failures: int) -> str:
    tensors = scan.tensors
    values = count(sum(tensor.stats.size for tensor in tensors), "value")
    files = count(len({tensor.file for tensor in tensors}), "file")
    parts = [
        _count_and_first([t for t in tensors if not t.stats.ok], "with NaN or Inf")
        or "no NaN or Inf"
    ]
    if request.cast is not None:
        target = request.cast.target.name
        misfits = [t for t in tensors if t.stats.ok and not t.ok]
        fitting = sum(t.fit is not None and t.fit.ok for t in tensors)
        parts.append(
            _count_and_first(misfits, f"would not fit {target}")
            or f"{fitting:,} would fit {target}"
        )
    if scan.filtered:
        parts.append(f"{scan.filtered:,} more left out by the patterns")
    if failures:
        parts.append(f"{count(failures, 'file or tensor', 'files or tensors')} could not be read")
    return f"{count(len(tensors), 'tensor')}, {values} in {files}: {'; '.join(parts)}"


def _count_and_first(tensors: list[Scanned], predicate: str) -> str:
    """Write ``2 with NaN or Inf (w, ...)``, or nothing if there are no tensors."""
    if not tensors:
        return ""
    first = printable(tensors[0].stats.name or Path(tensors[0].file).name)
    return f"{len(tensors):,} {predicate} ({first}{', ...' if tensors[1:] else ''})"
