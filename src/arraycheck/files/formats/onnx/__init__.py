"""ONNX models, with their weights inside or in external files.

The onnx library has the schema and the dtypes, and decodes small tensors. `outline` has it parse a
model without the large ones, `graphs` finds the tensors, and this module says where their data is.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....core.dtypes import DTYPES, DType
from ...opening import OpenedPath, beside, optional_library
from ...ranges import ReadAt, packed_size, reopening_reader
from ...stored import Loaded, Member, Stored, Unread, checked_shape, packed
from .. import RAW, by_suffix
from . import outline
from .graphs import Constant, constants


def parts(path: Path) -> set[Path]:
    """List the files of external data, except any that can be read in a format of its own."""
    onnx, model = _parsed(path)
    tensors = (c.value for c in constants(model) if isinstance(c.value, onnx.TensorProto))
    files = {beside(path.parent, _notes(t).get("location")) for t in tensors if _is_external(t)}
    return {file for file in files if by_suffix(file) in (None, RAW)}


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the initializers and the other constants of a model."""
    onnx, model = _parsed(opened.path)
    digest_of = functools.cache(_sha1)
    missing: set[Path] = set()
    for constant in constants(model):
        if not isinstance(constant.value, onnx.TensorProto):
            yield Loaded(constant.name, constant.value)
            continue
        try:
            if _is_external(constant.value):
                file = beside(opened.path.parent, _notes(constant.value).get("location"))
                if not file.is_file():
                    missing.add(file)
                    continue
            yield _tensor(onnx, constant, opened, digest_of)
        except ValueError as error:
            yield Unread(constant.name, str(error), is_failure=True)
    for file in sorted(missing):
        yield Unread("", f"its external data is missing: {file.name}", is_failure=True)


def _parsed(path: Path) -> tuple[Any, Any]:
    onnx = optional_library("onnx", "an ONNX model", "onnx")
    model = onnx.ModelProto()
    with path.open("rb") as file:
        outline.parse_into(model, file, path.stat().st_size)
    # A file that was cut between two fields is a valid message. These two come late in it.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        msg = "it is truncated, or is no ONNX model: it lacks a graph or its operator sets"
        raise ValueError(msg)
    return onnx, model


def _notes(tensor: Any) -> dict[str, str]:
    return {note.key: note.value for note in tensor.external_data}


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _tensor(
    onnx: Any, constant: Constant, opened: OpenedPath, digest_of: Callable[[Path], str]
) -> Member:
    name, tensor, notes = constant.name, constant.value, _notes(constant.value)
    if tensor.data_type == tensor.STRING:
        return Unread(name, "it holds no numbers (dtype string)")
    dtype, shape = _dtype(onnx, tensor.data_type), checked_shape(list(tensor.dims))
    if _is_external(tensor):
        return _external(name, dtype, shape, notes, opened.path.parent, digest_of)
    if outline.IN_PLACE in notes:
        start, size = map(int, notes[outline.IN_PLACE].split())
        return _in_file(name, dtype, shape, opened.read_at, start, size)
    return Loaded(name, onnx.numpy_helper.to_array(tensor), constant.is_literal)


def _dtype(onnx: Any, code: int) -> DType:
    try:
        return DTYPES[np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)).name]
    except KeyError:
        msg = f"its element type {code} is not known to this release of the onnx package"
        raise ValueError(msg) from None


def _size_of(dtype: DType, shape: tuple[int, ...]) -> int:
    return packed_size(dtype.bits * dtype.parts, math.prod(shape))


def _in_file(
    name: str, dtype: DType, shape: tuple[int, ...], read_at: ReadAt, start: int, size: int
) -> Stored:
    if size != _size_of(dtype, shape) or start < 0:
        msg = f"it has {size:,} bytes at offset {start:,}, which is not {dtype.name}{list(shape)}"
        raise ValueError(msg)
    return packed(name, dtype, shape, read_at, start)


def _external(
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    notes: dict[str, str],
    directory: Path,
    digest_of: Callable[[Path], str],
) -> Stored:
    file = beside(directory, notes["location"])
    start, size = int(notes.get("offset") or 0), int(notes.get("length") or _size_of(dtype, shape))
    if start + size > file.stat().st_size:
        msg = f"its external data is truncated: {file.name} has only {file.stat().st_size:,} bytes"
        raise ValueError(msg)

    def verify() -> None:
        if digest_of(file) != notes["checksum"].lower():
            msg = f"its external data is damaged: {file.name} has the wrong SHA-1"
            raise ValueError(msg)

    tensor = _in_file(name, dtype, shape, reopening_reader(file), start, size)
    return dataclasses.replace(tensor, verify=verify if notes.get("checksum") else None)


def _sha1(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()
