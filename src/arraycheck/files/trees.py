"""Naming the tensors of a format that stores a tree, as PyTorch and Flax do.

Such a format rebuilds its tree from plain containers, with a `Leaf` where a tensor would be. The
tensors then get the names that `stats` and `compare` give to those of the same tree in memory.
"""

import dataclasses
from collections.abc import Iterator

from ..adapters.measure import leaves_of
from ..core.trees import MAX_DEPTH, holds_nothing, join
from .stored import Loaded, Member, Stored


class Leaf:
    """Members whose names are relative to a place in a tree, and so are usually empty.

    A bare member would be taken for a container, being a dataclass or a tuple.
    """

    def __init__(self, *members: Member) -> None:
        self.members = members


def members_of(tree: object, prefix: str = "") -> Iterator[Member]:
    """Yield what is in a tree, with its path as its name."""
    if holds_nothing(tree):
        return
    for path, leaf in leaves_of(tree, None)[1]:
        for member in leaf.members if isinstance(leaf, Leaf) else [Loaded("", leaf)]:
            # A tensor that has attributes is beside them, under the key "".
            name = join(join(prefix, path.removesuffix(".")), member.name)
            if isinstance(member, Stored):
                yield dataclasses.replace(member, name=name)
            else:
                yield member._replace(name=name)


def limit_depth(depth: int) -> None:
    """Refuse a tree that nests too deeply to be named, before Python's own limit is met."""
    if depth > MAX_DEPTH:
        msg = f"it nests deeper than the limit of {MAX_DEPTH} levels"
        raise ValueError(msg)
