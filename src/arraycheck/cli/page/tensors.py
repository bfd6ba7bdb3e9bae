"""Which records of a log are the same tensor, at different steps and on different ranks.

A record has no identifier. Records of one *source* (an operation, name, phase and line) are told
apart by their order in the step: the nth in one step continues the nth of the step before.

A validation pass upsets that count, since it runs the same lines again in some steps, before or
after the training pass. So where a step has more records of a source than is usual, the training
pass is picked out of them. The others are *extra*, and make tensors of their own. The evidence is,
strongest first: which pass the backward pass follows, the shapes, and the magnitudes.

A *turn* is one step of one stream, and a *group* is the records of one source in one turn.
"""

from typing import NamedTuple

import numpy as np

from ...core.blocks import HostArray
from ...logs.columns import factorize, occurrence_index

_MAX_SHAPES = 3  # a tensor that has more shapes than this has a varying one, such as a length
_RECORDS_PER_SHAPE = 4  # with fewer, its shapes cannot be said to repeat


class Records(NamedTuple):
    """Records in the order of execution. The first two fields and `shape` are numbers from 0."""

    source: HostArray
    stream: HostArray  # a rank's file
    step: HostArray
    shape: HostArray
    is_backward: HostArray
    failed: HostArray
    peak: HostArray


def identify(records: Records) -> tuple[HostArray, HostArray]:
    """Return each record's tensor, as a number from 0, and whether it is of an extra pass."""
    if not len(records.step):
        return records.source, records.failed
    site = factorize(records.source, records.stream)
    turn = factorize(records.stream, records.step)
    group = factorize(site, turn)
    nth, count = occurrence_index(group), np.bincount(group)[group]

    position = np.arange(len(turn))
    last_backward = _largest(np.where(records.is_backward, position, -1), turn)
    is_last_turn = turn == turn[_largest(position, records.stream)]
    # Validation may also have steps of its own. They have no backward pass, but nor has a step
    # that failed or was cut short.
    trains = last_backward >= 0
    is_extra = ~trains & (_mean(trains, site, nth == 0) > 0.5)
    is_extra &= ~is_last_turn & (_largest(records.failed.astype(int), turn) == 0)

    counted = (nth == 0) & ~is_extra
    enough_turns = np.bincount(site, counted)[site] > 2
    usual = _low_count(count, site, counted & ~(is_last_turn & enough_turns))
    start = np.zeros(len(turn), np.int64)  # where in its group the training pass begins
    if (crowded := (count > usual) & ~is_extra).any():
        regular = (count == usual) & ~is_extra
        comes_last = _ends_its_turn(records, site, turn, nth, count - usual, usual, regular)
        start = np.where(crowded & comes_last, count - usual, 0)
        precedes = position < last_backward
        preceding = np.bincount(group, precedes).astype(np.int64)[group]
        by_backward = crowded & (preceding >= usual) & (_mean(precedes, site, regular) > 0.9)
        start = np.where(by_backward, preceding - usual, start)
    is_extra |= (nth < start) | (nth >= start + usual)

    # The batches of a validation pass all go into one tensor.
    tensor = factorize(records.source, is_extra, (nth - start) % usual)
    # With no backward pass to go by, only its shapes can show validation in steps of its own.
    variant = factorize(tensor, records.shape)
    shapes = np.bincount(tensor[np.unique(variant, return_index=True)[1]])[tensor]
    by_shape = (shapes <= _MAX_SHAPES) & (
        np.bincount(tensor)[tensor] >= _RECORDS_PER_SHAPE * shapes
    )
    by_shape &= ~is_extra & (not records.is_backward.any())
    return factorize(tensor, np.where(by_shape, records.shape, 0)), is_extra


def _largest(values: HostArray, keys: HostArray) -> HostArray:
    """Return for each element the largest value among those of its key. Values are at least -1."""
    largest = np.full(keys.max() + 1, -1)
    np.maximum.at(largest, keys, values)
    spread: HostArray = largest[keys]
    return spread


def _mean(values: HostArray, keys: HostArray, chosen: HostArray) -> HostArray:
    """Return for each element the mean of the chosen values of its key, or 0 if there is none."""
    means = np.bincount(keys, values & chosen) / np.maximum(np.bincount(keys, chosen), 1)
    spread: HostArray = means[keys]
    return spread


def _low_count(count: HostArray, site: HostArray, chosen: HostArray) -> HostArray:
    """Return the first decile of each site's chosen counts, which a stray step cannot move."""
    order = np.flatnonzero(chosen)[np.lexsort((count[chosen], site[chosen]))]
    sites, starts, lengths = np.unique(site[order], return_index=True, return_counts=True)
    low = np.ones(site.max() + 1, np.int64)
    low[sites] = count[order[starts + lengths // 10]]
    spread: HostArray = low[site]
    return spread


def _ends_its_turn(
    records: Records,
    site: HostArray,
    turn: HostArray,
    nth: HostArray,
    surplus: HostArray,
    usual: HostArray,
    regular: HostArray,
) -> HostArray:
    """Return where a turn's last records are more like those of a regular step than its first.

    All the groups of a turn vote together, since validation comes before training in all of them
    or in none.
    """
    size = len(turn)
    # Sorted by site, place in the group and position, so that a search finds the step before.
    first_slot = np.append(0, np.cumsum(np.bincount(site, usual) // np.bincount(site)))
    slot = first_slot.astype(np.int64)[site]
    known = np.sort(((slot + nth) * size + np.arange(size))[regular])
    with np.errstate(divide="ignore"):
        level = np.log(records.peak)

    def unlikeness(place: HostArray) -> tuple[HostArray, HostArray]:
        """Sum by turn how far the records would be, in these places, from a regular step's."""
        rows = np.flatnonzero((surplus > 0) & (place >= 0) & (place < usual))
        own = (slot + place)[rows]
        at = np.maximum(
            np.searchsorted(known, own * size + rows) - 1, np.searchsorted(known, own * size)
        )
        other = known[np.minimum(at, len(known) - 1)] % size
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(level[rows] - level[other]), posinf=0)
        turns = turn.max() + 1
        shapes = np.bincount(turn[rows], records.shape[rows] != records.shape[other], turns)
        return shapes, np.bincount(turn[rows], distance, turns)

    (first_shapes, first_distance), (last_shapes, last_distance) = map(
        unlikeness, (nth, nth - surplus)
    )
    ends: HostArray = np.where(
        first_shapes == last_shapes, last_distance < first_distance, last_shapes < first_shapes
    )[turn]
    return ends
