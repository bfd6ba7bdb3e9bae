"""Finding the array files below some paths, and the shards that ought to be among them.

An incomplete checkpoint must not pass a scan. So a missing shard is a failure, whether an index
file lists it or a name like ``model-00001-of-00003`` implies it. Other files that are skipped are
returned too, as an `Omission` each. A path that the user named is expected to hold arrays, so
skipping it is a failure. Of one that was merely found in a directory, `unread` is the judge.
"""

import collections
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.formatting import natural_order, printable
from . import formats, unread
from .checkpoints import cause_of
from .opening import beside, read_json
from .stored import Unread

_INDEX_SUFFIXES = tuple(f".{kind}.index.json" for kind in ("safetensors", "bin", "msgpack", "h5"))
SHARD = re.compile(
    r"(.*)-(\d{1,5})-of-(\d{1,5})(\.(?:safetensors|bin|pth?|msgpack|h5|gguf))", re.DOTALL
)
_MAX_REPEATS = 3
# These keep copies of the files beside them, or empty files that are named like weights.
_TOOL_DIRECTORIES = (".git", ".hg", ".svn", ".dvc", ".no_exist")


class FoundFile(NamedTuple):
    """A file to read, or a directory that is one checkpoint, as a Zarr store is."""

    path: Path
    indexed_names: frozenset[str] = frozenset()  # the tensors that an index says are in it
    parts: frozenset[Path] = frozenset()  # other files that are read with it


class Omission(NamedTuple):
    """A file, or the part `name` of one, that was passed over or that could not be read."""

    file: str
    name: str
    cause: str
    is_failure: bool

    def __str__(self) -> str:
        place = f"{self.file}, tensor '{self.name}'" if self.name else self.file
        return printable(f"{place}: {self.cause}")


def find(paths: Iterable[Path]) -> tuple[list[FoundFile], list[Omission]]:
    """Return the files to read, each once, and the omissions: what is skipped or missing."""
    found: dict[str, FoundFile] = {}
    omissions: dict[Omission, None] = {}
    visited: set[Path] = set()
    for path in paths:
        for item in _visit(path, visited, named=True):
            if isinstance(item, Omission):
                omissions[item] = None
            else:
                # A shard may be found both in its directory and through an index.
                key = _key(item.path)
                earlier = found.setdefault(key, item)
                found[key] = earlier._replace(
                    indexed_names=earlier.indexed_names | item.indexed_names
                )
    # A part, such as the external data of an ONNX model, may have been met before its owner.
    parts = {_key(part) for item in found.values() for part in item.parts} - {
        key for key, item in found.items() if item.parts
    }
    files = [item for key, item in found.items() if key not in parts]
    return files, [omission for omission in omissions if _key(omission.file) not in parts]


def _key(path: Path | str) -> str:
    """Identify a file without following links: a download cache links several names to one."""
    return os.path.abspath(path)  # noqa: PTH100


def missing_from(found: FoundFile, names: Iterable[str]) -> Iterator[Omission]:
    """Yield the tensors that the index puts in a shard, and that it lacks."""
    present = {name.replace("/", ".") for name in names}  # the index of a Flax model has slashes
    for name in sorted(found.indexed_names):
        if name.replace("/", ".") not in present:
            yield Omission(str(found.path), name, "the index lists it, but it is not there", True)


def omissions_of(file: str, members: Sequence[Unread]) -> Iterator[Omission]:
    """Yield what was not read of a file. A cause that fails many tensors is told once."""
    counts = collections.Counter(member.cause for member in members if member.is_failure)
    told = set()
    for name, cause, is_failure in members:
        if not is_failure or counts[cause] <= _MAX_REPEATS:
            yield Omission(file, name, cause, is_failure)
        elif cause not in told:
            told.add(cause)
            yield Omission(file, name, f"{cause} (and so for {counts[cause] - 1:,} more)", True)


def _visit(path: Path, visited: set[Path], *, named: bool) -> Iterator[FoundFile | Omission]:
    """Yield what is at or below a path. `named` says whether the user gave this very path."""

    def omitted(cause: str, *, is_failure: bool = named) -> Omission:
        return Omission(str(path), "", cause, is_failure)

    try:
        path.stat()
        if path.is_dir():
            if not path.name.startswith(".") or named or formats.by_markers(path):
                yield from _visit_directory(path, visited)
            elif path.name not in _TOOL_DIRECTORIES and _has_arrays_below(path):
                cause = "it is a hidden directory that may hold arrays; name it to have it read"
                yield omitted(cause, is_failure=True)
            else:
                yield omitted("a hidden directory")
        elif not path.is_file():
            yield omitted("not a regular file")
        elif path.name.startswith("._") and not named and _is_apple_double(path):
            yield omitted("the attributes that macOS keeps beside a file")
        elif named and (row := formats.by_markers(path.parent)) and path.name in row.markers:
            yield from _visit_directory(path.parent, visited)  # it stands for its checkpoint
        elif _is_index(path):
            yield from _shards(path)
        elif path.name == "_CHECKPOINT_METADATA" and not named:
            yield from _missing_items(path)
        else:
            yield _visit_file(path, named=named)
    except (OSError, ValueError) as error:
        yield omitted(cause_of(error), is_failure=True)


def _visit_directory(path: Path, visited: set[Path]) -> Iterator[FoundFile | Omission]:
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    parts: frozenset[Path] = frozenset()
    if row := formats.by_markers(path):
        parts = _parts(path, row)
        yield FoundFile(path, parts=parts)
        if not row.has_parts:
            return
    children = sorted(set(path.iterdir()) - parts, key=lambda child: natural_order(child.name))
    for child in children:
        yield from _visit(child, visited, named=False)
    yield from _missing_shards(children)


def _has_arrays_below(directory: Path) -> bool:
    """Whether a scan of a directory would read anything, or fail. It stops at the first such."""
    items = _visit_directory(directory, set())
    return any(isinstance(item, FoundFile) or item.is_failure for item in items)


def _visit_file(path: Path, *, named: bool) -> FoundFile | Omission:
    with path.open("rb") as file:
        start = file.read(formats.START_BYTES)
        row = formats.by_content(file) or formats.by_suffix(path)
    if row or named or formats.is_zip(start):
        return FoundFile(path, parts=_parts(path, row))
    cause = unread.suspicion(path.name, start, path.stat().st_size)
    return Omission(str(path), "", cause or "not in a known format", cause is not None)


def _parts(path: Path, row: formats.Format | None) -> frozenset[Path]:
    if row is not None and row.has_parts:
        with contextlib.suppress(Exception):  # reading the file will report this
            return frozenset(row.reader().parts(path))
    return frozenset()


def _is_apple_double(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\0\5\x16\7"


def holds_arrays(path: Path) -> bool:
    """Whether a regular file's name or first bytes say that it is of arrays."""
    if formats.by_suffix(path) is not None or _is_index(path):
        return True
    with path.open("rb") as file:
        start = file.read(formats.START_BYTES)
        if formats.is_zip(start) or formats.by_content(file):
            return True
    return unread.is_known_format(path.name, start)


def _is_index(path: Path) -> bool:
    if path.name.endswith(".weights.json"):  # as Keras names one, and as a config might be named
        with path.open("rb") as file:
            return b'"weight_map"' in file.read(formats.START_BYTES)
    return path.name.endswith(_INDEX_SUFFIXES)


def _missing_items(listing: Path) -> Iterator[Omission]:
    """Yield what a step of Orbax lacks. Each of its items, such as the weights, is a directory."""
    items = read_json(listing).get("item_handlers")
    for name in items if isinstance(items, dict) else ():
        if not beside(listing.parent, name).exists():
            yield _missing(listing.parent / name)


def _shards(index: Path) -> Iterator[FoundFile | Omission]:
    """Yield the shards that an index file lists, or an omission for each that is missing."""
    weights = read_json(index).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        msg = "it has no weight_map"
        raise ValueError(msg)
    names: dict[Path, set[str]] = {}
    for name, places in weights.items():
        for place in places if isinstance(places, list) else [places]:
            shard = beside(index.parent, place)
            # The index of HDF5 shards names layers or variables, and not the datasets.
            names.setdefault(shard, set()).update([] if shard.suffix == ".h5" else [name])
    shards = {path: names[path] for path in sorted(names, key=lambda p: natural_order(str(p)))}
    # A download often takes every index, and the weights in one format only.
    if not any(map(Path.is_file, shards)):
        suffixes = {path.suffix for path in shards}
        others = (path for path in index.parent.iterdir() if SHARD.fullmatch(path.name))
        is_failure = all(path.suffix in suffixes for path in others)
        yield Omission(str(index), "", "none of its shards is there", is_failure)
        return
    for path, indexed_names in shards.items():
        yield FoundFile(path, frozenset(indexed_names)) if path.is_file() else _missing(path)


def _missing_shards(children: list[Path]) -> Iterator[Omission]:
    """Yield the gaps in each series of numbered shards among the files of a directory."""
    series: dict[tuple[str, int, str, str], set[int]] = {}
    for child in children:
        shard = SHARD.fullmatch(child.name)
        if shard and not child.name.startswith("._"):
            stem, number, total, suffix = shard.groups()
            series.setdefault((stem, len(number), total, suffix), set()).add(int(number))
    for (stem, digits, total, suffix), numbers in series.items():
        # Some count from 0, and then the total is either the count or the last number.
        last = int(total) - 1 if 0 in numbers else int(total)
        for number in sorted(set(range(1, last + 1)) - numbers):
            yield _missing(children[0].with_name(f"{stem}-{number:0{digits}}-of-{total}{suffix}"))


def _missing(shard: Path) -> Omission:
    return Omission(str(shard), "", "this shard of the checkpoint is missing", True)
