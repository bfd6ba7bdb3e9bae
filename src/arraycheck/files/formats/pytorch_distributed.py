"""The checkpoints of `torch.distributed.checkpoint`: a directory with a file or more for each rank.

A ``.distcp`` file is many `torch.save` archives end to end, one for each shard of a tensor and for
each other value. A pickle, ``.metadata``, says where each is, and which box of its tensor a shard
fills. PyTorch's own reader unpickles that without restriction, so it is not used.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...core.blocks import BlockIndex
from ...core.dtypes import DTYPES, DType
from ...core.formatting import natural_order
from .. import stored
from ..checkpoints import cause_of
from ..measure import damaged
from ..opening import OpenedPath, beside
from ..ranges import reopening_reader, shifted
from ..shards import Shards
from ..stored import Member, Stored, Unread, checked_shape
from ..trees import Leaf, members_of
from .torch_save.layouts import read_saved
from .torch_save.tensors import dtype_name
from .torch_save.unpickling import Pickled, unpickle


def parts(path: Path) -> list[Path]:
    """List the files of the ranks. Trainers keep others beside them, such as ``meta.pt``."""
    return [*_metadata_files(path), *path.glob("*.distcp")]


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe each tensor, with its shards joined, and the other values."""
    described: dict[str, Any] = {}
    items: dict[str, list[_Item]] = collections.defaultdict(list)
    for path in _metadata_files(opened.path):
        try:
            _read_metadata(path, described, items)
        except (AttributeError, LookupError, TypeError):
            msg = f"its {path.name} does not describe a distributed checkpoint"
            raise ValueError(msg) from None
        except ValueError as error:
            msg = f"{path.name}: {error}"
            raise ValueError(msg) from None

    unusable: set[Path] = set()
    yield from _check_files(opened.path, itertools.chain(*items.values()), unusable)
    for name, description in described.items():
        if any(item.file in unusable for item in items[name]):
            continue  # reported once, with the file
        try:
            if "chunks" in (description.state or ()):
                yield from _tensors(name, description.state, items[name])
            else:
                yield from _values(name, items[name])
        except ValueError as error:
            yield Unread(name, str(error), is_failure=True)


class _Item(NamedTuple):
    """Where one `torch.save` archive is and, for a shard, the box of its tensor that it fills."""

    file: Path
    offset: int
    length: int
    transforms: tuple[str, ...]
    origin: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()

    def members(self) -> list[Member]:
        if self.transforms:
            msg = f"it was saved through {', '.join(self.transforms)}, which is not read"
            raise ValueError(msg)
        try:
            return list(read_saved(shifted(reopening_reader(self.file), self.offset), self.length))
        except Exception as error:  # `zipfile` has errors of its own
            raise self.error(cause_of(error)) from None

    def shard(self, dtype: DType) -> Stored:
        match self.members():
            case [Stored() as shard] if (shard.dtype, shard.shape) == (dtype, self.shape):
                return shard
            case [Unread(cause=cause), *_]:
                raise self.error(cause)
        cause = "it is not the tensor that the metadata describes"
        raise self.error(cause)

    def error(self, cause: object) -> ValueError:
        return ValueError(f"in {self.file.name}: {cause}")


def _metadata_files(path: Path) -> list[Path]:
    """Return the one file of metadata or, if the ranks saved without communicating, each one's."""
    if (path / ".metadata").is_file():
        return [path / ".metadata"]
    return sorted(path.glob("__*.metadata"), key=lambda file: natural_order(file.name))


def _size(value: Any) -> tuple[int, ...]:
    return checked_shape(value.args[0] if isinstance(value, Pickled) else value)


def _read_metadata(path: Path, described: dict[str, Any], items: dict[str, list[_Item]]) -> None:
    """Add what a file describes, by name, and where the items of each name are."""
    with path.open("rb") as file:
        metadata = unpickle(file).state
    place_of = functools.cache(functools.partial(beside, path.parent))
    shapes = {
        (name, _size(chunk.state["offsets"])): _size(chunk.state["sizes"])
        for name, description in metadata["state_dict_metadata"].items()
        for chunk in (description.state or {}).get("chunks", ())
    }
    described.update(metadata["state_dict_metadata"])
    for index, info in metadata["storage_data"].items():
        name, place = index.state["fqn"], info.state
        offset, length = checked_shape([place["offset"], place["length"]])
        transforms = tuple(place.get("transform_descriptors") or ())
        item = _Item(place_of(place["relative_path"]), offset, length, transforms)
        if index.state.get("offset") is not None:
            origin = _size(index.state["offset"])
            item = item._replace(origin=origin, shape=shapes[name, origin])
        items[name].append(item)


def _check_files(directory: Path, items: Iterator[_Item], unusable: set[Path]) -> Iterator[Unread]:
    """Report each file that is not as long as its items, and note those that cannot be read."""
    ends: dict[Path, int] = dict.fromkeys(directory.glob("*.distcp"), 0)
    for item in items:
        ends[item.file] = max(ends.get(item.file, 0), item.offset + item.length)
    for file in sorted(ends, key=lambda file: natural_order(file.name)):
        size = file.stat().st_size if file.is_file() else None
        if size is None or size < ends[file]:
            unusable.add(file)
            state = "missing" if size is None else f"truncated: {size:,} of {ends[file]:,} bytes"
            yield Unread("", f"its shard {file.name} is {state}", is_failure=True)
        elif size > ends[file]:  # left by an earlier save with more ranks, for instance
            cause = f"it has {size - ends[file]:,} bytes that the metadata does not describe"
            yield Unread(file.name, cause, is_failure=True)


def _values(name: str, items: list[_Item]) -> Iterator[Member]:
    """Describe something that is no tensor, such as a scheduler's setting."""
    if not items:
        msg = "the metadata lists it, but does not say where it is"
        raise ValueError(msg)
    for number, item in enumerate(items):
        yield from members_of(Leaf(*item.members()), _name_of_copy(name, number))


def _name_of_copy(name: str, number: int) -> str:
    return f"{name}#{number + 1}" if number else name


def _tensors(name: str, description: dict[str, Any], items: list[_Item]) -> Iterator[Stored]:
    """Describe a tensor. Ranks that saved without communicating each have a copy of a replica."""
    shape, dtype = _size(description["size"]), dtype_name(description["properties"].state[0])
    if dtype not in DTYPES:
        msg = f"its dtype {dtype} is not read in a distributed checkpoint"
        raise ValueError(msg)
    copies: list[list[_Item]] = [[]]
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    for item in items:
        if math.prod(item.shape):  # a rank may get no rows of a small tensor
            if seen[item.origin] == len(copies):
                copies.append([])
            copies[seen[item.origin]].append(item)
            seen[item.origin] += 1
    for number, copy in enumerate(copies):
        copy.sort(key=lambda item: item.origin)
        yield _joined(_name_of_copy(name, number), DTYPES[dtype], shape, copy)


def _joined(name: str, dtype: DType, shape: tuple[int, ...], items: list[_Item]) -> Stored:
    boxes = [(item.origin, item.shape) for item in items]
    shards = Shards(shape, boxes, lambda number: items[number].shard(dtype))

    def verify() -> None:
        for number, item in enumerate(items):
            if damage := damaged(shards[number]):
                raise item.error(damage.cause)
        shards.forget()

    return _Sharded(
        dtype,
        shape,
        shards.fetch,
        name=name,
        block_size=stored.BLOCK_BYTES // dtype.itemsize,
        thread_safe=True,
        backend="torch",
        verify=verify,
        shards=shards,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sharded(Stored):
    """A tensor that is quickest to read a shard at a time, each in its own order."""

    shards: Shards

    def tiles(self, block_size: int | None = None) -> Iterator[BlockIndex]:
        for number, (origin, _) in enumerate(self.shards.boxes):
            for tile in self.shards[number].tiles(block_size or self.block_size):
                yield tuple(
                    slice(start + axis.start, start + axis.stop)
                    for start, axis in zip(origin, tile, strict=True)
                )
