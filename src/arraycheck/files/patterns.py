"""The shell patterns of ``--include`` and ``--exclude``, which `scan` and `compare` share."""

import fnmatch
import functools
import os
from collections.abc import Sequence
from pathlib import PurePath


def matches(patterns: Sequence[str], file: str, name: str = "") -> bool:
    """Whether a pattern matches the whole name of a tensor, or of its file.

    The file's path as messages print it matches too, but only as it is: ``*optimizer*`` must not
    match every file of a run that is called ``new_optimizer``. For the same reason, only a pattern
    that ends in a slash matches the directories that a file is in.
    """
    return any(
        (name and _matches_name(pattern, name)) or (file and _matches_file(pattern, file))
        for pattern in patterns
    )


def _matches_name(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)  # a name may hold brackets


@functools.lru_cache(maxsize=1024)  # it is asked for each tensor of a file
def _matches_file(pattern: str, file: str) -> bool:
    path = PurePath(file)
    paths = [path, *path.parents] if pattern.endswith(("/", os.sep)) else [path]
    return any(
        p.name and (p == PurePath(pattern) or _matches_name(pattern.rstrip(f"/{os.sep}"), p.name))
        for p in paths
    )
