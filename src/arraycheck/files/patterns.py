"""The shell patterns of ``--include`` and ``--exclude``, which `scan` and `compare` share."""

import fnmatch
from collections.abc import Sequence
from pathlib import PurePath


def matches(patterns: Sequence[str], file: str, name: str = "") -> bool:
    """Whether a pattern matches the whole name of a tensor, or of its file.

    The file's path as messages print it matches too, but only as it is: ``*optimizer*`` must not
    match every file of a run that is called ``new_optimizer``.
    """
    if not patterns:
        return False
    path = PurePath(file)
    if file and any(pattern and PurePath(pattern) == path for pattern in patterns):
        return True
    texts = [text for text in (name, path.name) if text]
    return any(text == p or fnmatch.fnmatchcase(text, p) for p in patterns for text in texts)
