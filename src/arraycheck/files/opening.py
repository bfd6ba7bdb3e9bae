"""What the modules of the formats share: the path being read, optional libraries and JSON."""

import contextlib
import functools
import importlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ..core.dtypes import DType
from .formats import START_BYTES
from .ranges import ReadAt, reader_of

if TYPE_CHECKING:
    from .archives import Archive

MAX_JSON_BYTES = 32 << 20


class OpenedPath:
    """A file or a directory that is being read. What a format needs of it is opened on first use.

    `dtype` is what the user gave for raw and untyped elements. Tensors are fetched after a format
    has listed them, so a format puts whatever must stay open until then on `cleanup`.
    """

    def __init__(self, path: Path, dtype: DType | None, cleanup: contextlib.ExitStack) -> None:
        self.path, self.dtype, self.cleanup = path, dtype, cleanup

    @functools.cached_property
    def file(self) -> BinaryIO:
        """The open file. A format gets it at position 0."""
        return self.cleanup.enter_context(self.path.open("rb"))

    @functools.cached_property
    def size(self) -> int:
        """The size of the file."""
        return os.fstat(self.file.fileno()).st_size

    @functools.cached_property
    def start(self) -> bytes:
        """The first bytes of the file, in which signatures are looked for."""
        self.file.seek(0)
        start = self.file.read(START_BYTES)
        self.file.seek(0)
        return start

    @functools.cached_property
    def read_at(self) -> ReadAt:
        """A reader of the file, for any thread."""
        return reader_of(self.file)

    @functools.cached_property
    def archive(self) -> "Archive":
        """The file as a zip archive, for one that starts as such."""
        from .archives import Archive

        return self.cleanup.enter_context(Archive(self.read_at, self.size))


def beside(directory: Path, relative: object) -> Path:
    """Return the file that a checkpoint names as a part of itself. It may not name any other."""
    if not isinstance(relative, str) or Path(relative).anchor or ".." in Path(relative).parts:
        msg = f"it names {relative!r}, which is no file of its directory"
        raise ValueError(msg)
    return directory / relative


def optional_library(module: str, purpose: str, extra: str) -> Any:
    """Import an optional library, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        msg = f"{purpose} needs {module}, which the '{extra}' extra installs ({error})"
        raise ValueError(msg) from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that describes others."""
    if path.stat().st_size > MAX_JSON_BYTES:
        msg = f"{path.name} is larger than the limit of {MAX_JSON_BYTES:,} bytes"
        raise ValueError(msg)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        msg = f"{path.name} is damaged: {error}"
        raise ValueError(msg) from None
    if not isinstance(content, dict):
        msg = f"{path.name} is damaged: it holds no JSON object"
        raise ValueError(msg)
    return content
