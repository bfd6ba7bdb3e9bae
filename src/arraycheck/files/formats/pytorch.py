"""PyTorch checkpoints in one file. `torch_save` says how they are read without running them."""

from collections.abc import Iterator

from ..opening import OpenedPath
from ..stored import Member
from . import is_zip
from .torch_save import layouts


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the tensors, arrays and numbers of a checkpoint."""
    if is_zip(opened.start):
        return layouts.archive_members(opened.archive)
    return layouts.sequence_members(opened.file, opened.read_at, opened.size)
