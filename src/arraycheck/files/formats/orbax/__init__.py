"""Orbax checkpoints: a Zarr array for each leaf of a tree, in a directory or in an OCDBT database.

TensorStore reads both, as it does for Orbax itself, which would import JAX and restore whole
arrays. The file ``_METADATA`` lists the leaves, so one that is absent is known to be missing.
`streaming` takes over the arrays whose chunks are too large to hold.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoints import cause_of
from ...opening import OpenedPath, beside, optional_library, read_json
from ...stored import Loaded, Member, Stored, Unread
from .. import zarr
from .locations import Location, database_locations
from .streaming import streamed

_ARRAY_FILES = (".zarray", "zarr.json")
_OWN_FILES = (
    *("_METADATA", "_CHECKPOINT_METADATA", "_sharding", "_strings.json", "array_metadatas"),
    *("commit_success.txt", "manifest.ocdbt", "ocdbt.process_*"),
)
_UNFINISHED = ".orbax-checkpoint-tmp"  # in the name of a directory until its save is committed
_INDEX_CACHE_BYTES = 16 << 20  # without a cache, each read would decode the database's index anew


def parts(path: Path) -> Iterator[Path]:
    """List what `members` accounts for. The msgpack file of an old checkpoint is left to Flax."""
    for pattern in _OWN_FILES:
        yield from path.glob(pattern)
    if (path / "manifest.ocdbt").exists():
        yield path / "d"
    else:
        yield from (beside(path, name) for name in _leaves(_metadata(path)))


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the arrays of a checkpoint, by their dotted paths in the tree."""
    tensorstore = optional_library("tensorstore", "an Orbax checkpoint", "orbax")
    path, metadata = opened.path, _metadata(opened.path)
    if any(_UNFINISHED in name for name in path.absolute().parts[-2:]):  # an item, or its step
        yield Unread("", "Orbax has not finished saving it", is_failure=True)
    leaves = _leaves(metadata)
    spec: dict[str, Any] = {"driver": "file", "path": f"{path.resolve()}/"}
    is_database = (path / "manifest.ocdbt").exists()
    locations = {}
    if is_database:
        locations = database_locations(tensorstore, tensorstore.KvStore.open(spec).result(), path)
        cache = {"total_bytes_limit": _INDEX_CACHE_BYTES}
        spec = {"driver": "ocdbt", "base": spec, "cache_pool": cache}
    elif leaves and (metadata.get("use_ocdbt") or any(path.glob("ocdbt.process_*"))):
        msg = "its manifest.ocdbt is missing"
        raise ValueError(msg)
    store = tensorstore.KvStore.open(spec).result()
    places = (key.decode().rpartition("/") for key in store.list().result())
    arrays = {name: file for name, _, file in places if file in _ARRAY_FILES}
    complete = bool(metadata.get("store_array_data_equal_to_fill_value"))

    def locate(name: str, key: str) -> Location | None:
        if not is_database and (file := path / name / key).is_file():
            return Location(file, 0, file.stat().st_size)
        return locations.get(f"{name}/{key}")

    for name in leaves | (arrays if is_database else {}):
        if name not in arrays:
            yield Unread(name, "_METADATA lists it, but it is not there", is_failure=True)
            continue
        try:
            array = store / f"{name}/"
            described = json.loads(array[arrays[name]])
            for member in zarr.array_members(
                tensorstore, name, array, described, opened.dtype, has_every_chunk=complete
            ):
                if not isinstance(member, Stored):
                    yield member
                elif leaves.get(name) == "scalar" and not member.shape:  # it was a plain number
                    yield Loaded(name, member.fetch_all()[()])
                else:
                    yield streamed(member, described, functools.partial(locate, name))
        except ValueError as error:
            yield Unread(name, cause_of(error), is_failure=True)


def _metadata(path: Path) -> dict[str, Any]:
    return read_json(path / "_METADATA") if (path / "_METADATA").exists() else {}


def _leaves(metadata: dict[str, Any]) -> dict[str, str]:
    """Return the type of each leaf that is stored as an array, by its name."""
    leaves = {}
    for leaf in metadata.get("tree_metadata", {}).values():
        value = leaf["value_metadata"]
        if not value.get("skip_deserialize") and value["value_type"] != "string":
            leaves[".".join(str(key["key"]) for key in leaf["key_metadata"])] = value["value_type"]
    return leaves
