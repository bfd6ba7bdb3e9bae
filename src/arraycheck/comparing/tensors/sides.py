"""One side of a comparison by elements: a tree or a checkpoint, as tensors by name.

The two sides may be in different formats, or sharded differently. So a tensor is identified by its
name and by its *part*, such as ``model`` or ``optimizer``, which is its file's path without the
shard number and suffix. A tree or a single file has one part, ``""``.

A checkpoint may have more shards than a process may open. So a side holds a function for each
tensor, which opens the file again if it has been closed to make room for others.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from ...adapters.measure import leaves_of
from ...core.dtypes import DType
from ...core.errors import with_subject
from ...core.formatting import printable
from ...core.trees import join
from ...files import checkpoints
from ...files.discovery import SHARD, FoundFile, Omission, find, missing_from, omissions_of
from ...files.measure import damaged, unreadable
from ...files.stored import Loaded, Stored, Unread, stored_leaf

_MAX_OPEN = 32  # files
_MODEL_STEMS = ("pytorch_model", "flax_model")

# By name: a function that returns the tensor, or None if it cannot be read.
Tensors = dict[str, Callable[[], Stored] | None]


class Side:
    """Tensors by the `parts` of a checkpoint (a model, an optimizer) and then by name."""

    def __init__(self, label: str, x: object, dtype: DType | None) -> None:
        self.parts: dict[str, Tensors] = {}
        self.omissions: list[Omission] = []
        self._dtype = dtype
        self._open: dict[Path, tuple[contextlib.ExitStack, list[Stored | Unread]]] = {}
        if isinstance(x, Path):
            files, self.omissions = find([x])
            for found in files:
                self._list(found, _part_of(found, x))
        else:
            for name, leaf in leaves_of(x, None)[1]:
                try:
                    tensor = stored_leaf(name, leaf)
                except (TypeError, ValueError) as error:
                    subject = f"'{printable(join(label, name))}'"
                    raise with_subject(error, "compare", subject) from error.__cause__
                self.parts.setdefault("", {})[name] = _constant(tensor)
        if not self.parts:
            self.close()
            msg = f"{x} holds no log and no arrays" if isinstance(x, Path) else f"{label} is empty"
            raise ValueError(next((str(o) for o in self.omissions if o.is_failure), msg))

    def close(self) -> None:
        """Close the files."""
        while self._open:
            self._open.popitem()[1][0].close()

    def _list(self, found: FoundFile, part: str) -> None:
        """Add the tensors of a file to a part, and what cannot be read to the omissions."""
        try:
            members = self._members(found.path)
        except Exception as error:  # each format's library fails in its own way
            self.omissions.append(Omission(str(found.path), "", checkpoints.cause_of(error), True))
            return
        self.omissions += missing_from(found, (member.name for member in members))
        members = [damaged(member) or member for member in members]
        unread = [member for member in members if isinstance(member, Unread)]
        self.omissions += omissions_of(str(found.path), unread)
        if any(member.name in self.parts.get(part, ()) for member in members):
            # The same weights in two formats, or a file for each rank.
            part = (Path(part).parent / found.path.name).as_posix()
        for number, member in enumerate(members):
            get = functools.partial(self._tensor, found.path, number, member.name)
            # A failure with no name is of the file, and stands for no tensor.
            if isinstance(member, Stored) or (member.is_failure and member.name):
                tensors = self.parts.setdefault(part, {})
                name = f"{member.name}#{number}" if member.name in tensors else member.name
                tensors[name] = get if isinstance(member, Stored) else None

    def _members(self, path: Path) -> list[Stored | Unread]:
        """Return what a file holds. Opening it may close the one that was opened longest ago."""
        if path not in self._open:
            if len(self._open) == _MAX_OPEN:
                self._open.pop(next(iter(self._open)))[0].close()
            with contextlib.ExitStack() as stack:
                members = stack.enter_context(checkpoints.open_members(path, self._dtype))
                stored = [_as_stored(m) if isinstance(m, Loaded) else m for m in members]
                self._open[path] = stack.pop_all(), stored
        return self._open[path][1]

    def _tensor(self, path: Path, number: int, name: str) -> Stored:
        for member in self._members(path)[number : number + 1]:
            if isinstance(member, Stored) and member.name == name:
                return member
        msg = f"{path} changed while it was being read"
        raise ValueError(msg)


def by_name(a: Side, b: Side) -> tuple[Tensors, Tensors]:
    """Name the tensors so that counterparts have one name: ``part:name`` if there are several."""
    parts = [a.parts, b.parts]
    for mine, theirs in ((0, 1), (1, 0)):
        if len(parts[mine]) == 1:  # match it with the other's part that shares most names
            ((own, tensors),) = parts[mine].items()
            overlap = {p: (len(t.keys() & tensors), p == own) for p, t in parts[theirs].items()}
            parts[mine] = {max(overlap, key=overlap.__getitem__): tensors}
    several = len({*parts[0], *parts[1]}) > 1

    def full_name(part: str, name: str) -> str:
        if not several:
            return name
        return f"{part}:{name}" if name else part

    in_a, in_b = (
        {
            full_name(part, name): get
            for part, tensors in side.items()
            for name, get in tensors.items()
        }
        for side in parts
    )
    if len(in_a) == len(in_b) == 1 and "" in (*in_a, *in_b):  # a lone array has no name
        name = max(*in_a, *in_b)
        in_a, in_b = ({name: next(iter(side.values()))} for side in (in_a, in_b))
    return in_a, in_b


def cannot_compare(name: str, cause: str) -> str:
    """Write the failure of one tensor, which may have no name."""
    return f"cannot compare '{printable(name)}': {cause}" if name else f"cannot compare: {cause}"


def _constant(tensor: Stored) -> Callable[[], Stored]:
    return lambda: tensor


def _as_stored(member: Loaded) -> Stored | Unread:
    try:
        return unreadable(member) or stored_leaf(member.name, member.leaf)
    except (TypeError, ValueError) as error:
        # A random generator's state has integers that no array holds.
        return Unread(member.name, str(error), is_failure=not isinstance(member.leaf, int))


def _part_of(found: FoundFile, root: Path) -> str:
    """Name a file within its checkpoint, alike for every shard and whatever its format."""
    if not root.is_dir() or found.path == root:
        return ""
    path = found.path.relative_to(root)
    shard = SHARD.fullmatch(path.name)
    stem = shard[1] if shard else path.stem
    return (path.parent / ("model" if stem in _MODEL_STEMS else stem)).as_posix()
