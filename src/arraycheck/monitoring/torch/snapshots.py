"""What is kept in every step, so that one that fails can be taken back and run again.

Nobody knows beforehand which step will fail, so all of this is cheap: references, and copies only
of what is small.
"""

import collections
import contextlib
import copy
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from ...adapters import libraries
from ...adapters.torch import private
from ...adapters.torch.batches import PLAIN, find_memory
from ...adapters.torch.unobserved import device_types, unobserved
from ...core.trees import MAX_DEPTH, join
from ...instrument.operands import map_leaves
from ...instrument.torch.distributed import local_forward
from ...instrument.torch.hooks import HOOKS
from ...tracing import values
from ...tracing.guard.snapshot import PYTHON_RANDOM
from ..observing import leaves_by_path
from .updates import unwrapped

T = TypeVar("T", "MicroBatch", "ModelCall")

_MAX_KEPT, _MAX_KEPT_BYTES = 1024, 256 << 20
_MAX_BUFFER_BYTES = 32 << 20
_IMMUTABLE = (type(None), bool, int, float, str, torch.dtype, torch.device)


class RandomState:
    """The state of the global generators of Python, NumPy and PyTorch."""

    def __init__(self) -> None:
        numpy = libraries.load("numpy", "hooks").HOOKS
        sources = [PYTHON_RANDOM, *numpy.generators().values(), *HOOKS.generators().values()]
        self._saved = [(source, unobserved(source.save)()) for source in sources]

    @unobserved
    def restore(self) -> None:
        """Put it back."""
        for source, state in self._saved:
            source.restore(state)


class Schedules:
    """The state of some optimizers' learning rates and schedulers, taken only at a failure."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # An optimizer does not know its schedulers, so they are looked for among all objects.
        base, ids = torch.optim.lr_scheduler.LRScheduler, set(map(id, optimizers))
        found = [vars(x) for x in gc.get_objects() if issubclass(type(x), base)]
        tables = [own for own in found if id(unwrapped(own.get("optimizer"))) in ids]
        groups = [group for one in optimizers for group in one.param_groups]
        self._tables = [(table, dict(table)) for table in (*tables, *groups)]
        rates = [group.get("lr") for group in groups]
        self._rates = [(x, x.clone()) for x in rates if isinstance(x, torch.Tensor)]

    def restore(self) -> None:
        """Put it back."""
        for table, earlier in self._tables:
            table.update(earlier)
        for rate, earlier in self._rates:
            rate.copy_(earlier)


def _versions(tensors: list[torch.Tensor]) -> list[int | None]:
    return [private.version(x) for x in tensors]


def _nbytes(tensors: list[torch.Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


class Kept(Generic[T]):
    """The batches or the calls of one update. Past a limit none are kept, since all are needed."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.count = self._bytes = 0

    def add(self, item: T) -> None:
        """Add one. The newest is not counted towards the limit, since the loop holds it anyway."""
        if self.count >= _MAX_KEPT or self._bytes > _MAX_KEPT_BYTES:
            self.items.clear()
        self.items.append(item)
        self.count += 1
        self._bytes += item.nbytes

    def all(self) -> list[T]:
        """Return them, or nothing if some have been let go."""
        return list(self.items) if len(self.items) == self.count else []

    def keep(self, items: Sequence[T]) -> None:
        """Start again with these."""
        self.items, self.count, self._bytes = [], 0, 0
        for item in items:
            self.add(item)

    def clear(self) -> None:
        """Start again."""
        self.keep(())


class MicroBatch:
    """A batch as the loop got it: from the loader `source`, or with a function to `rerun` it."""

    def __init__(
        self, batch: object, source: object, rerun: Callable[[Any], object] | None
    ) -> None:
        self.source, self.rerun, self.random = source, rerun, RandomState()
        self._tensors: list[torch.Tensor] = []
        self._batch = _copy_containers(batch, self._tensors)
        self._versions, self.nbytes = _versions(self._tensors), _nbytes(self._tensors)

    def fresh(self) -> object:
        """Return the batch, in containers that the loop may change."""
        return _copy_containers(self._batch, [])

    def leaves(self) -> dict[str, Any]:
        """Return what it holds, by path."""
        try:
            return leaves_by_path(self._batch, "batch")
        except (TypeError, ValueError):
            return {}

    def references(self) -> list[weakref.ref[torch.Tensor]]:
        """Return its tensors, without keeping them alive."""
        return list(map(weakref.ref, self._tensors))

    def has_changed(self) -> bool:
        """Whether the loop has written to one of its tensors."""
        return self._versions != _versions(self._tensors)


def _copy_containers(x: Any, tensors: list[torch.Tensor], depth: int = 0) -> Any:
    """Copy a batch's dicts and lists, since loops pop the labels. List its tensors."""

    def below(child: Any) -> Any:
        return _copy_containers(child, tensors, depth + 1)

    if isinstance(x, torch.Tensor):
        tensors.append(x)
    elif depth < MAX_DEPTH and type(x) in (list, tuple):
        is_flat = len(x) > 100 and isinstance(x[0], _IMMUTABLE)  # such as token ids
        return type(x)(x if is_flat else map(below, x))
    elif depth < MAX_DEPTH and isinstance(x, (dict, collections.UserDict)):
        clone = copy.copy(x)
        for key, child in x.items():
            if (copied := below(child)) is not child:
                clone[key] = copied
        return clone
    return x


class ModelCall:
    """A call of the model, which can be made again if it took only tensors and constants."""

    @unobserved
    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.module, self.random = module, RandomState()
        self.number, self.micro_batch = private.next_node_number(), 0
        self._tensors: list[torch.Tensor] = []
        self._is_plain = True
        self.args, self.kwargs = map_leaves((args, kwargs), self._keep)
        self._versions, self.nbytes = _versions(self._tensors), _nbytes(self._tensors)
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in device_types()
            if torch.is_autocast_enabled(kind)
        }

    def _keep(self, x: object) -> object:
        if isinstance(x, torch.Tensor) and private.unwrapped(x) is x:
            self._tensors.append(x.detach())
            return self._tensors[-1]
        if not isinstance(x, _IMMUTABLE):  # such as a cache, which a second call would add to
            self._is_plain = False
            return None
        return x

    def arguments(self) -> dict[object, object]:
        """Return its arguments, by position or by keyword."""
        return {**dict(enumerate(self.args)), **self.kwargs}

    @unobserved
    def is_like(self, other: "ModelCall") -> bool:
        """Whether another call has tensors of the same values."""
        return len(self._tensors) == len(other._tensors) and all(
            _key(x) == _key(y) and bool(((x == y) | ((x != x) & (y != y))).all())
            for x, y in zip(self._tensors, other._tensors, strict=True)
            if type(x) in PLAIN and x.layout is torch.strided and not x.is_nested
        )

    def can_repeat(self) -> bool:
        """Whether its arguments are all at hand as they were."""
        return self._is_plain and self._versions == _versions(self._tensors)

    def repeat(self) -> Any:
        """Call it again, with no gradients."""
        module = self.module
        if isinstance(module, nn.parallel.DistributedDataParallel):
            call = local_forward(module)  # the wrapper itself would expect a backward pass
        else:
            call = module
        self.random.restore()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return call(*self.args, **self.kwargs)


class Buffers:
    """A copy of the model's buffers from before the step.

    A forward pass updates running statistics, so a NaN is in those before any update can be
    dropped. The smallest are copied, as many as fit a limit.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._places: list[tuple[nn.Module, str]] = []
        self._keys: list[tuple[Any, ...]] = []
        self._copies: list[torch.Tensor] = []
        self._groups: list[list[int]] = []
        self._is_certain = False
        self.choose()

    @unobserved
    def choose(self) -> None:
        """Look for the buffers again."""
        found = [(module, name, x) for module, name, x in self._all() if type(x) in PLAIN]
        found = [place for place in found if place[2].dtype != torch.bool and find_memory(place[2])]
        room, places = _MAX_BUFFER_BYTES, []
        for module, name, x in sorted(found, key=lambda place: place[2].nbytes):
            room -= x.nbytes
            if room >= 0:
                places.append((module, name))
        if places != self._places:
            self._places, self._keys = places, []

    def _all(self) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
        for module in self._root.modules():
            for name, x in module.named_buffers(recurse=False):
                yield module, name, x

    def _current(self) -> list[Any]:
        return [getattr(module, name, None) for module, name in self._places]

    @unobserved
    def save(self, *, is_certain: bool) -> None:
        """Copy them. It is not certain to be a step's start if more code may run before that."""
        tensors, self._is_certain = self._current(), is_certain
        if not all(type(x) in PLAIN for x in tensors):
            self.choose()
            tensors = self._current()
        keys = [_key(x) for x in tensors]
        with torch.no_grad(), torch.inference_mode(False):
            if keys != self._keys:
                self._keys, self._copies = keys, list(map(torch.empty_like, tensors))
                kinds = dict.fromkeys(key[:2] for key in keys)
                self._groups = [[i for i, key in enumerate(keys) if key[:2] == k] for k in kinds]
            for group in self._groups if keys else ():
                private.copy_each([self._copies[i] for i in group], [tensors[i] for i in group])

    def copies(self) -> dict[str, torch.Tensor]:
        """Return the copies of those that are floats, by path."""
        paths = {id(module): path for path, module in self._root.named_modules()}
        pairs = zip(self._places, self._copies if self._keys else (), strict=False)
        named = {join(paths.get(id(module)), name): x for (module, name), x in pairs}
        return {path: x for path, x in named.items() if x.is_floating_point()}

    @unobserved
    def restore(self) -> None:
        """Put them back. A copy that may be out of date replaces only a NaN or an Inf."""
        for x, key, earlier in zip(self._current(), self._keys, self._copies, strict=False):
            has_changed = type(x) in PLAIN and _key(x) == key and not torch.equal(x, earlier)
            if has_changed and (self._is_certain or not values.surely_finite(x)):
                HOOKS.overwrite(x, earlier)


def _key(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.shape
