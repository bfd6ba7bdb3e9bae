"""Pairing two sequences in order, where either may have items that the other lacks.

This is a diff, but `difflib` is quadratic on sequences as repetitive as a training log. Here both
sequences are walked together, and after a mismatch they are resynchronized at the nearest place
where a few tokens in a row are equal again. That costs no more than the distance skipped.

The first pass pairs by key alone. If one of several items with the same key is missing, that pass
cannot tell which, and may pair the rest off by one. So where a region has both an unpaired item and
a pair whose values disagree, it is aligned again on tokens made of the key and the rounded values.
The new pairs are kept only if they are clearly better. A region with nothing unpaired is never
realigned, or a real difference could be explained away as a shift.

A *token* is an integer that stands for an item. A *region* is a row ``[start in a, stop in a, start
in b, stop in b]`` of an array.
"""

import array
import sys
from collections.abc import Callable

import numpy as np

from ...core.blocks import HostArray

Pairs = tuple[HostArray, HostArray]  # positions in each sequence, both increasing
# Takes a rounding's width and offset, and gives each sequence's tokens of key and rounded value.
ValueTokens = Callable[[float, float], Pairs]
Agree = Callable[[HostArray, HostArray], HostArray]  # whether the values of each pair agree

_CONTEXTS = (4, 2, 1)  # how many tokens in a row must be equal to resynchronize, strictest first
# A rounding is a bin width, as a fraction of the tolerance; an offset of the bins; and the contexts
# to try. The surest matches come first, and a second offset catches close values that fell on two
# sides of a bin's edge. The first stage only splits a long region, so that chance matches where the
# runs really differ cannot spoil the rest.
_Rounding = tuple[float, float, tuple[int, ...]]
_STAGES: list[list[_Rounding]] = [
    [(1.0, 0.0, (6,))],
    [(0.1, 0.0, _CONTEXTS), (0.1, 0.5, (1,)), (1.0, 0.25, (2, 1)), (1.0, 0.75, (1,))],
]
_MAX_LOOKAHEAD = 2048  # how far to look for equal values; any further, and they are equal by chance
_ANCHOR_RUN = 3  # the middle one of so many consecutive pairs that agree is an anchor, and is kept
_GAIN_PER_LOSS = (
    4  # realigning must gain more than so many agreeing pairs for each pair that it loses
)
NO_PAIRS = (np.zeros(0, np.int64), np.zeros(0, np.int64))


def align(keys: Pairs, value_tokens: ValueTokens, agree: Agree) -> Pairs:
    """Pair items of equal key, in order. Where keys repeat, the values decide between them."""
    sizes = len(keys[0]), len(keys[1])
    a, b = _fill_gaps(keys, NO_PAIRS, np.array([[0, sizes[0], 0, sizes[1]]]))
    all_paired = len(a) == sizes[0] == sizes[1]
    if len(a) and not all_paired:
        for roundings in _STAGES:
            a, b = _realigned((a, b), keys, roundings, value_tokens, agree)
    return a, b


def _realigned(
    pairs: Pairs, keys: Pairs, roundings: list[_Rounding], value_tokens: ValueTokens, agree: Agree
) -> Pairs:
    """Pair the doubtful regions again by their values, and keep that where it is much better."""
    (a, b), sizes = pairs, (len(keys[0]), len(keys[1]))
    good = agree(a, b)
    if good.all():
        return a, b

    # A doubtful region lies between anchors, and has both an unpaired item and a disagreeing pair.
    steady = good[1:] & good[:-1] & (np.diff(a) == 1) & (np.diff(b) == 1)
    anchored = np.zeros(len(a), bool)
    if len(a) >= _ANCHOR_RUN:
        anchored[1:-1] = steady[1:] & steady[:-1]
    regions = _gaps((a[anchored], b[anchored]), sizes)
    region_of = np.searchsorted(regions[:, 0], a[~anchored], side="right") - 1
    paired = np.bincount(region_of, minlength=len(regions))
    agreeing = np.bincount(region_of, good[~anchored], len(regions))
    longest = np.maximum(regions[:, 1] - regions[:, 0], regions[:, 3] - regions[:, 2])
    doubtful = (agreeing < paired) & (paired < longest)
    if not doubtful.any():
        return a, b

    # Pair by value first, and then by key alone in the gaps that are left.
    by_value = NO_PAIRS
    for width, offset, contexts in roundings:
        by_value = _fill_gaps(
            value_tokens(width, offset), by_value, regions[doubtful], contexts, _MAX_LOOKAHEAD
        )
    new_a, new_b = _fill_gaps(keys, by_value, regions[doubtful])
    new_region_of = np.searchsorted(regions[:, 0], new_a, side="right") - 1
    lost = paired - np.bincount(new_region_of, minlength=len(regions))
    gained = np.bincount(new_region_of, agree(new_a, new_b), len(regions)) - agreeing
    better = doubtful & (gained > _GAIN_PER_LOSS * np.maximum(lost, 0))
    kept, taken = anchored.copy(), better[new_region_of]
    kept[~anchored] = ~better[region_of]
    return _joined((a[kept], b[kept]), (new_a[taken], new_b[taken]))


def _joined(first: Pairs, second: Pairs) -> Pairs:
    """Merge two sets of pairs. They must not cross, since each side is sorted on its own."""
    a, b = (np.sort(np.concatenate(side)) for side in zip(first, second, strict=True))
    return a, b


def _gaps(pairs: Pairs, sizes: tuple[int, int]) -> HostArray:
    """Return the regions between pairs that have an unpaired item on either side."""
    a, b = pairs
    edges = [
        np.append(0, a + 1),
        np.append(a, sizes[0]),
        np.append(0, b + 1),
        np.append(b, sizes[1]),
    ]
    nonempty = (edges[0] < edges[1]) | (edges[2] < edges[3])
    return np.stack([edge[nonempty] for edge in edges], axis=1)


def _fill_gaps(
    tokens: Pairs,
    pairs: Pairs,
    regions: HostArray,
    contexts: tuple[int, ...] = _CONTEXTS,
    lookahead: int = sys.maxsize,
) -> Pairs:
    """Add to `pairs`, which lie within `regions`, what else can be paired there."""
    sizes = len(tokens[0]), len(tokens[1])
    # Drop the tokens that only one side has: they cannot be paired, and would break up contexts.
    kept = [_ranges(regions[:, at], regions[:, at + 1] - regions[:, at]) for at in (0, 2)]
    a, b = tokens[0][kept[0]], tokens[1][kept[1]]
    kind = np.unique(np.concatenate([a, b]), return_inverse=True)[1]
    shared = np.bincount(kind[: len(a)], minlength=len(kind)) > 0
    shared &= np.bincount(kind[len(a) :], minlength=len(kind)) > 0
    kept = [kept[0][shared[kind[: len(a)]]], kept[1][shared[kind[len(a) :]]]]
    a, b = tokens[0][kept[0]], tokens[1][kept[1]]
    for context in contexts:
        gaps = _clipped(_gaps(pairs, sizes), regions)
        # From positions in the whole sequences to positions among the tokens that were kept.
        gaps = np.hstack(
            [np.searchsorted(kept[0], gaps[:, :2]), np.searchsorted(kept[1], gaps[:, 2:])]
        )
        gaps = gaps[(gaps[:, 0] < gaps[:, 1]) & (gaps[:, 2] < gaps[:, 3])]
        if not len(gaps):
            break
        found = _pair_greedily(a, b, context, gaps, lookahead)
        pairs = _joined(pairs, (kept[0][found[0]], kept[1][found[1]]))
    return pairs


def _clipped(gaps: HostArray, regions: HostArray) -> HostArray:
    """Return the parts of the gaps that are in the regions. Both are in order and disjoint."""
    starts = np.union1d(gaps[:, 0], regions[:, 0])
    if not len(gaps):
        return gaps
    gap, region = (
        rows[np.maximum(np.searchsorted(rows[:, 0], starts, side="right") - 1, 0)]
        for rows in (gaps, regions)
    )
    # The intersection has the later of the starts and the earlier of the stops.
    parts = np.where([True, False, True, False], np.maximum(gap, region), np.minimum(gap, region))
    return parts[(parts[:, 0] == starts) & (parts[:, 0] < parts[:, 1])]  # type: ignore[no-any-return]


def _context_hashes(tokens: HostArray, context: int) -> HostArray:
    """Hash each token together with the ``context - 1`` that follow it."""
    hashes = tokens.astype(np.int64)
    for distance in range(1, context):
        hashes *= 0x2545F4914F6CDD1D
        hashes[:-distance] += tokens[distance:] + 1
    return hashes


def _pair_greedily(
    a: HostArray, b: HostArray, context: int, regions: HostArray, lookahead: int
) -> Pairs:
    """Pair each region's tokens while they are equal, and resynchronize after a mismatch.

    This loops in Python over every token, so it reads memoryviews, which index faster than arrays.
    """
    x, y = a.data, b.data
    x_ahead, y_ahead = _context_hashes(a, context).data, _context_hashes(b, context).data
    runs = array.array("q")  # for each run of pairs: its start in a, its start in b, its length
    for region in regions:
        i, i_stop, j, j_stop = region.tolist()
        while i < i_stop and j < j_stop:
            start, stop, shift = i, min(i_stop, i + j_stop - j), j - i
            while i < stop and x[i] == y[i + shift]:
                i += 1
            j = i + shift
            runs.extend((start, start + shift, i - start))
            if i == stop:
                break
            skip = _first_common(x_ahead[i:i_stop][:lookahead], y_ahead[j:j_stop][:lookahead])
            if skip is None:
                break
            i, j = i + skip[0], j + skip[1]
            if x[i] != y[j]:  # the hashes collided
                i, j = i + 1, j + 1
    starts_a, starts_b, lengths = np.frombuffer(runs, np.int64).reshape(-1, 3).T
    return _ranges(starts_a, lengths), _ranges(starts_b, lengths)


def _ranges(starts: HostArray, lengths: HostArray) -> HostArray:
    """Concatenate ``range(start, start + length)`` for each start and length."""
    positions: HostArray = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    return positions + np.arange(len(positions))


def _first_common(x: memoryview, y: memoryview) -> tuple[int, int] | None:
    """Return the positions of the first token that both have, looking as far into each."""
    in_x: dict[int, int] = {}
    in_y: dict[int, int] = {}
    for distance in range(max(len(x), len(y))):
        if distance < len(y):
            in_y.setdefault(y[distance], distance)
        if distance < len(x):
            in_x.setdefault(x[distance], distance)
        found = []
        if distance < len(x) and x[distance] in in_y:
            found.append((distance, in_y[x[distance]]))
        if distance < len(y) and y[distance] in in_x:
            found.append((in_x[y[distance]], distance))
        if found:
            return min(found, key=sum)
    return None
