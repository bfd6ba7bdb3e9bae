"""Measuring every tensor of a file, in bounded memory.

Each tensor is cut into tiles, and a few tiles make a task for a pool of threads. A task holds one
tile at a time, and only a bounded number of tasks are queued. Their results are merged in the order
of submission, so that sums do not depend on which thread finished first.

A tensor that cannot be read becomes an `Omission`, and the scan goes on with the others. With
``--scheduler``, `scan_file` runs on a Dask worker, so its arguments and result must be picklable.
"""

import collections
import contextlib
import fnmatch
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..adapters.measure import measure
from ..core.blocks import BlockIndex
from ..core.dtypes import DTYPES, DType
from ..core.partial import Partial, merge
from ..core.stats import Stats
from ..files import checkpoints
from ..files.discovery import FoundFile, Omission, missing_from, omissions_of
from ..files.measure import damaged, partial_of, stats_of, unreadable
from ..files.stored import Loaded, Member, Stored, Unread, stored_values
from ..kernels import settings
from .sentinels import is_sentinel

if TYPE_CHECKING:
    from .fits import Cast, Fit, Tally

_MAX_THREADS = 8  # each holds a block, and more add nothing to a file's speed
_TILES_PER_TASK = 8
_SENTINEL = "it is infinite, as a limit or a best value so far may be; that is no finding"


class Request(NamedTuple):
    """Which tensors to read, the dtype of raw files, and the cast to count, if any."""

    dtype: DType | None = None
    cast: "Cast | None" = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def excludes(self, file: str, name: str = "") -> bool:
        """Whether a pattern rules a file out, or one tensor of it."""
        return _matches(self.exclude, file, name)

    def wants(self, file: str, name: str) -> bool:
        """Whether the patterns leave a tensor in."""
        included = not self.include or _matches(self.include, file, name)
        return included and not self.excludes(file, name)


def _matches(patterns: tuple[str, ...], file: str, name: str) -> bool:
    if not patterns:
        return False
    texts = [text for text in (name, Path(file).name) if text]
    return any(text == p or fnmatch.fnmatchcase(text, p) for p in patterns for text in texts)


class Scanned(NamedTuple):
    """A tensor that has been read."""

    file: str
    stats: Stats
    fit: "Fit | None"

    @property
    def ok(self) -> bool:
        """Whether it is finite and, if that was asked, fits."""
        return self.stats.ok and (self.fit is None or self.fit.ok)


class Scan(NamedTuple):
    """The results for one or more files."""

    tensors: list[Scanned]
    omissions: list[Omission]
    filtered: int = 0  # tensors that the patterns left out


def scan_file(
    found: FoundFile, request: Request, advance: Callable[[float], None] = lambda _: None
) -> Scan:
    """Read a file, and never raise for what is in it. `advance` gets each fraction that is done."""
    file = str(found.path)
    scan = Scan([], [])
    try:
        with checkpoints.open_members(found.path, request.dtype) as members:
            wanted = [_to_read(m, request) for m in members if _is_wanted(m, file, request)]
            scan = scan._replace(filtered=len(members) - len(wanted))
            scan.omissions.extend(missing_from(found, (member.name for member in members)))
            if not members:
                scan.omissions.append(Omission(file, "", "it holds no tensors", False))
            outcomes = _verified(wanted, _outcomes(wanted, request, advance))
            unread = []
            for member, outcome in zip(wanted, outcomes, strict=True):
                if isinstance(outcome, Unread):
                    unread.append(outcome)
                elif is_sentinel(member, outcome[0]):
                    unread.append(Unread(member.name, _SENTINEL))
                else:
                    scan.tensors.append(Scanned(file, *outcome))
            scan.omissions.extend(omissions_of(file, unread))
    except Exception as error:  # each format's library fails in its own way
        scan.omissions.append(Omission(file, "", checkpoints.cause_of(error), True))
    return scan


_Outcome = tuple[Stats, "Fit | None"] | Unread
_Reading = tuple[Partial, list["Tally"]]


def _is_wanted(member: Member, file: str, request: Request) -> bool:
    if isinstance(member, Unread) and not member.name:
        return True  # it is of the file as a whole, and may hide a tensor of any name
    if isinstance(member, Stored) and member.scales is not None:  # it goes by two names
        names = (member.name, member.scales.name)
        is_excluded = any(request.excludes(file, name) for name in names)
        return not is_excluded and any(request.wants(file, name) for name in names)
    return request.wants(file, member.name)


def _to_read(member: Member, request: Request) -> Member:
    """Take a quantized tensor's scales in its place, unless a cast needs the values."""
    if isinstance(member, Stored) and member.scales is not None and request.cast is None:
        return member.scales
    return member


def _outcomes(
    members: list[Member], request: Request, advance: Callable[[float], None]
) -> Iterator[_Outcome]:
    stored = _read_stored([m for m in members if isinstance(m, Stored)], request, advance)
    with contextlib.closing(stored):
        for member in members:
            if isinstance(member, Loaded):
                yield _read_loaded(member, request)
            else:
                yield next(stored) if isinstance(member, Stored) else member


def _verified(members: list[Member], outcomes: Iterator[_Outcome]) -> list[_Outcome]:
    """Take the members' outcomes as they are read, and replace those whose checksum is wrong.

    Several tensors may share a checksum. It is verified after the last of them, when the reading
    has done its work.
    """
    checksums = [member.verify if isinstance(member, Stored) else None for member in members]
    last_user = {checksum: number for number, checksum in enumerate(checksums)}
    results, damage = [], {}
    for number, outcome in enumerate(outcomes):
        results.append(outcome)
        if last_user[checksums[number]] == number:
            damage[checksums[number]] = damaged(members[number])
    for number, checksum in enumerate(checksums):
        if (unread := damage[checksum]) and not isinstance(results[number], Unread):
            results[number] = unread._replace(name=members[number].name)
    return results


def _cast_for(dtype: DType | None, request: Request) -> "Cast | None":
    """Return the cast to count. A checkpoint's integers are indices and counters, and get none."""
    return request.cast if dtype is not None and dtype.is_float else None


def _read_loaded(member: Loaded, request: Request) -> _Outcome:
    if unread := unreadable(member):
        return unread
    try:
        stats = measure(member.leaf, member.name or None, False)
        cast = _cast_for(DTYPES.get(stats.dtype or ""), request)
        # A setting, such as eps, is not cast.
        if cast is None or isinstance(member.leaf, np.generic) or not hasattr(member.leaf, "dtype"):
            return stats, None
        return stats, cast.fit([cast.tally_of(stored_values(member.name, member.leaf))])
    except (TypeError, ValueError) as error:
        return Unread(member.name, str(error), is_failure=True)


def _read_tiles(tensor: Stored, tiles: list[BlockIndex], cast: "Cast | None") -> _Reading:
    partials, tallies = [], []
    for index in tiles:
        block = tensor.fetch(index)
        partials.append(partial_of(tensor, block, index))
        if cast is not None:
            tallies.append(cast.tally(block, tensor.dtype))
        del block  # so that the next gets the same memory, with no page faults
    return merge(partials), tallies


def _read_stored(
    tensors: list[Stored], request: Request, advance: Callable[[float], None]
) -> Generator[_Outcome, None, None]:
    """Yield each tensor's outcome. The parts are merged in order, whichever thread was first."""
    total = sum(math.prod(tensor.shape) for tensor in tensors) or 1
    readings = _readings(tensors, request)
    for number, parts in itertools.groupby(readings, key=lambda item: item[0]):
        tensor, partial, tallies, failure = tensors[number], Partial(), [], None
        for _, reading in parts:
            if isinstance(reading, Exception):
                if not failure:
                    failure = checkpoints.cause_of(reading)
                continue
            partial = merge([partial, reading[0]])
            tallies += reading[1]
            advance(reading[0].size / total)
        if failure:
            yield Unread(tensor.name, failure, is_failure=True)
            continue
        cast = _cast_for(tensor.dtype, request)
        yield stats_of(tensor.name, tensor, [partial]), None if cast is None else cast.fit(tallies)


def _readings(
    tensors: list[Stored], request: Request
) -> Iterator[tuple[int, _Reading | Exception]]:
    """Yield at least one reading for each tensor, by its number, with threads reading ahead."""
    failed: set[int] = set()

    def read(number: int, tiles: list[BlockIndex] | Exception) -> tuple[int, _Reading | Exception]:
        tensor = tensors[number]
        if isinstance(tiles, Exception):
            return number, tiles
        try:
            return number, _read_tiles(tensor, tiles, _cast_for(tensor.dtype, request))
        except Exception as error:
            failed.add(number)
            return number, error

    threads = min(settings.max_threads() or _usable_cpus(), _MAX_THREADS)
    ahead: collections.deque[Future[tuple[int, _Reading | Exception]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for number, tensor in enumerate(tensors):
            for task in _tasks(tensor):
                if tensor.thread_safe:
                    ahead.append(pool.submit(read, number, task))
                    while len(ahead) > 4 * threads:
                        yield ahead.popleft().result()
                else:  # read it on this thread, after all earlier tasks
                    while ahead:
                        yield ahead.popleft().result()
                    yield read(number, task)
                if number in failed:
                    break
        for future in ahead:
            yield future.result()


def _tasks(tensor: Stored) -> Iterator[list[BlockIndex] | Exception]:
    """Yield a tensor's tiles in groups: at least one, or the error of a shard that is damaged."""
    try:
        tiles = tensor.tiles()
        yield list(itertools.islice(tiles, _TILES_PER_TASK))
        while task := list(itertools.islice(tiles, _TILES_PER_TASK)):
            yield task
    except Exception as error:
        yield error


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
