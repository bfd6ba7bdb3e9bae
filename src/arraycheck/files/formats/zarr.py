"""Zarr stores, of version 2 or 3.

They are read through TensorStore, which knows bfloat16 and has no codec that unpickles.
"""

import base64
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.blocks import BlockIndex
from ...core.dtypes import DType
from ...core.trees import join
from ..opening import OpenedPath, optional_library, read_json
from ..stored import Member, Unread, sliced
from ..unread import inner_file
from . import START_BYTES, ZARR

_NODE_FILES = ZARR.markers  # each array or group is described by one


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the arrays of a store, and any file in it that belongs to none."""
    tensorstore = optional_library("tensorstore", "a Zarr store", "zarr")
    root, untyped = opened.path, opened.dtype

    def fail(error: OSError) -> None:
        raise error

    for place, folders, files in os.walk(root, onerror=fail):
        folder = Path(place)
        name = "/".join(folder.relative_to(root).parts)
        folders.sort()
        marker = next((marker for marker in _NODE_FILES if marker in files), None)
        try:
            metadata = read_json(folder / marker) if marker else {}
            if marker == ".zarray" or metadata.get("node_type") == "array":
                folders.clear()  # all below an array is its chunks
                store = tensorstore.KvStore.Spec({"driver": "file", "path": f"{folder.resolve()}/"})
                yield from array_members(tensorstore, name, store, metadata, untyped)
                continue
        except ValueError as error:
            folders.clear()
            yield Unread(name, str(error).partition(" [")[0], is_failure=True)
            continue
        links = [child for child in folders if (folder / child).is_symlink()]
        for other in sorted({*files, *links} - {*_NODE_FILES, ".zattrs", ".zmetadata"}):
            yield _stray(f"{name}/{other}".lstrip("/"), folder / other)


def _stray(name: str, path: Path) -> Unread:
    """Describe something in a store that is no array of it."""
    if path.is_dir():
        return Unread(name, "it is a link to a directory; scan that on its own", is_failure=True)
    if not path.is_file():
        return Unread(name, "it is not a regular file", is_failure=path.is_symlink())
    with path.open("rb") as file:
        return inner_file(name, file.read(START_BYTES), path.stat().st_size)


def array_members(
    tensorstore: Any,
    name: str,
    store: Any,
    metadata: dict[str, Any],
    untyped: DType | None,
    *,
    has_every_chunk: bool = False,
) -> Iterator[Member]:
    """Describe the array at the root of a key-value store, which is open or is given by its spec.

    An absent chunk stands for the fill value, unless the writer says that it stored every chunk.
    TensorStore opens a structured array a field at a time.
    """
    version3 = "node_type" in metadata
    stated = metadata.get("data_type" if version3 else "dtype")
    fields = {None: stated}
    if isinstance(stated, list):
        fields = {field[0]: field[1] for field in stated}
    for field, code in fields.items():
        path = join(name, field or "")
        kind = str(code.get("name") if isinstance(code, dict) else code)
        if re.match(r"[<>|][SUMm]|.*(string|utf32|bytes|datetime|timedelta)", kind) or (
            kind == "|O" and "vlen-utf8" in str(metadata.get("filters"))
        ):
            yield Unread(path, f"it holds no numbers (dtype {kind})")
            continue
        spec: dict[str, Any] = {
            "driver": "zarr3" if version3 else "zarr",
            "fill_missing_data_reads": not has_every_chunk,
            **({"field": field} if field else {}),
        }
        as_bytes = re.fullmatch(r"[<|]V([1248])", kind) if not field else None
        if as_bytes:  # TensorStore cannot hand these to NumPy, so they are read as integers
            fill = int.from_bytes(base64.b64decode(metadata.get("fill_value") or ""), "little")
            spec["metadata"] = metadata | {"dtype": f"<u{as_bytes[1]}", "fill_value": fill}
        opening = tensorstore.open(spec, kvstore=store, open=True, assume_metadata=bool(as_bytes))
        array = opening.result()
        stored = np.dtype(kind) if as_bytes else array.dtype.numpy_dtype
        chunk = array.chunk_layout.read_chunk.shape
        fetch = functools.partial(_zarr_block, array)
        yield from sliced(path, stored, array.shape, fetch, chunk=chunk, untyped=untyped)


def _zarr_block(array: Any, index: BlockIndex) -> Any:
    return array[index].read().result()
