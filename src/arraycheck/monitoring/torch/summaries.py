"""Summaries of tensors, in a number of launches that does not depend on how many there are."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ...adapters.batches import Batch, describe
from ...adapters.torch import private
from ...adapters.torch.batches import PLAIN, batches, start_kernel
from ...adapters.torch.unobserved import unobserved, without_autocast_or_grad
from ...core.measurement import Group
from ...core.partial import EVERYTHING
from ...instrument.torch.optimizers import local_part
from ..summaries import Measured, Part, Summaries, Summary, measure

_MAX_WAITING_BYTES = 128 << 20
_FOREACH_DTYPES = frozenset({"float16", "bfloat16", "float32", "float64"})


class _ByOperators(Part):
    """Tensors of one dtype on a device that has no native kernel."""

    def __init__(self, names: list[str], batch: Batch, *, means: bool) -> None:
        self._described = [
            (name, layout.dtype.name, layout.size * layout.times)
            for name, layout in zip(names, batch.layouts, strict=True)
        ]
        tensors = batch.arrays
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        columns = [private.largest_magnitudes(tensors), private.norms(tensors, wide)]
        if means:
            columns.append([x.mean(dtype=wide) for x in tensors])
        self.vector: Any = torch.cat([torch.stack(column).to(wide) for column in columns])
        self.values: list[float] | None = None

    def read(self) -> dict[str, Summary]:
        _fetch([self])
        assert self.values is not None
        n = len(self._described)
        means = self.values[2 * n :] or [math.nan] * n
        rows = zip(self._described, self.values[:n], self.values[n : 2 * n], means, strict=True)
        return {name: Summary.of_figures(dtype, size, *row) for (name, dtype, size), *row in rows}


@unobserved
def start(arrays: Mapping[str, Any], *, means: bool) -> tuple[list[Part], dict[str, Any]]:
    """Begin to read the plain tensors among `arrays`. Return the others too."""
    names, tensors = list(arrays), list(arrays.values())
    if not set(map(type, tensors)).issubset(PLAIN):
        tensors = list(map(local_part, tensors))
    parts: list[Part] = []
    taken: list[int] = []
    for batch in batches(tensors):
        if (reading := start_kernel(batch, EVERYTHING)) is not None:
            own = [names[position] for position in batch.positions]
            parts.append(Measured(Group(own, *describe(tuple(batch.layouts)), reading)))
            taken += batch.positions
            continue
        for dtype in sorted({layout.dtype.name for layout in batch.layouts} & _FOREACH_DTYPES):
            some = batch.only([layout.dtype.name == dtype for layout in batch.layouts])
            with without_autocast_or_grad():
                parts.append(_ByOperators([names[i] for i in some.positions], some, means=means))
            taken += some.positions
    left = sorted(set(range(len(names))).difference(taken)) if len(taken) < len(names) else []
    return parts, {names[position]: tensors[position] for position in left}


def summarize(tensors: Mapping[str, Any], *, means: bool = False, exact: bool = False) -> Summaries:
    """Begin to read tensors. If `exact`, each summary has its `Stats`, whatever that takes."""
    if exact:
        return Summaries(measure({k: local_part(x) for k, x in tensors.items()}), list(tensors))
    parts, others = start(tensors, means=means)
    return Summaries([*parts, *measure(others)], list(tensors))


def wait_for(several: list[Summaries]) -> None:
    """Bring results to the host with one wait for each device. The last was the last launched."""
    parts = [part for summaries in several for part in summaries.parts]
    _fetch([part for part in parts if isinstance(part, _ByOperators)])
    for part in reversed(parts):
        if not part.is_ready():
            part.is_finite()


@unobserved
def _fetch(parts: list[_ByOperators]) -> None:
    by_device: dict[torch.device, list[_ByOperators]] = {}
    for part in parts:
        if part.values is None:
            by_device.setdefault(part.vector.device, []).append(part)
    for group in by_device.values():
        dtype = functools.reduce(torch.promote_types, [part.vector.dtype for part in group])
        values = iter(torch.cat([part.vector.to(dtype) for part in group]).tolist())
        for part in group:
            part.values, part.vector = [next(values) for _ in range(len(part.vector))], None


class Collector:
    """Reads tensors that appear one by one, such as activations, several in each launch.

    Waiting keeps a tensor's memory in use, so there is a limit on the bytes that wait.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact
        self._waiting: dict[str, torch.Tensor] = {}
        self._bytes = 0
        self._parts: list[Part] = []
        self._order: list[str] = []

    def is_empty(self) -> bool:
        """Whether no tensor is waiting."""
        return not self._waiting

    def add(self, name: str, x: torch.Tensor) -> None:
        """Have a tensor read, by the next `launch` at the latest."""
        self._waiting[name] = x
        self._order.append(name)
        self._bytes += x.numel() * x.element_size()
        if self._bytes > _MAX_WAITING_BYTES:
            self.launch()

    def launch(self) -> None:
        """Begin to read those that are waiting."""
        waiting, self._waiting, self._bytes = self._waiting, {}, 0
        if waiting:
            self._parts += summarize(waiting, exact=self._exact).parts

    def finish(self) -> Summaries:
        """Return all that were added."""
        self.launch()
        return Summaries(self._parts, self._order)
