"""One tensor from the boxes that it is stored in."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.blocks import BlockIndex, HostArray, origin_of, shape_of
from .stored import Stored

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a shard's origin in its tensor, and its shape


class Shards:
    """The shards of a tensor. `opener` gives one by its number, when it is first needed."""

    def __init__(
        self, shape: tuple[int, ...], boxes: Sequence[Box], opener: Callable[[int], Stored]
    ) -> None:
        self.boxes, self._opener = boxes, opener
        self._opened: dict[int, Stored] = {}
        corners = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
        self._starts, self._stops = corners[:, 0], corners.sum(axis=1)
        covered = sum(math.prod(extents) for _, extents in boxes)
        if covered != math.prod(shape) or (self._stops > shape).any():
            msg = f"its shards hold {covered:,} values, and do not make up {list(shape)}"
            raise ValueError(msg)

    def __getitem__(self, number: int) -> Stored:
        if number not in self._opened:  # if two threads open it, both get the first one's
            self._opened.setdefault(number, self._opener(number))
        return self._opened[number]

    def forget(self) -> None:
        """Free what was opened. A checkpoint may have a hundred thousand shards."""
        self._opened.clear()

    def fetch(self, index: BlockIndex) -> HostArray:
        """Fetch a block from the shards that it touches."""
        origin, shape = np.array(origin_of(index), np.int64), shape_of(index)
        lows = np.maximum(self._starts, origin)
        highs = np.minimum(self._stops, origin + np.array(shape, np.int64))
        block, filled = None, 0
        for number in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            low, high, start = lows[number], highs[number], self._starts[number]
            piece = self[number].fetch(_index(low - start, high - start))
            if piece.shape == shape:
                return piece
            block = np.empty(shape, piece.dtype) if block is None else block
            block[_index(low - origin, high - origin)] = piece
            filled += piece.size
        if block is None or filled != block.size:
            msg = "its shards overlap, and leave a gap"
            raise ValueError(msg)
        return block


def _index(start: HostArray, stop: HostArray) -> BlockIndex:
    return tuple(map(slice, start.tolist(), stop.tolist()))
