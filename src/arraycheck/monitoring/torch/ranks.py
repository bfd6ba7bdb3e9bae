"""How the ranks of a `torch.distributed` job agree, and how the one that failed first is known.

The ranks talk through gloo, on the host. The figures are there already, so that takes no second
wait for the device, and does not come between the job's own collectives on it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...adapters.torch import private
from ...adapters.torch.uncompiled import outside
from ...adapters.torch.unobserved import unobserved
from ...core.undo import Undo
from ...instrument.torch.distributed import is_dtensor
from ...tracing.memory import ByOwner
from ..summaries import Summaries
from .summaries import Collector

T = TypeVar("T")

_gloo_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by world


def world_size() -> int:
    """Return the number of processes in the job."""
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def _group() -> Any:
    if "cpu:gloo" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _gloo_groups:
        _gloo_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _gloo_groups[dist.group.WORLD]


@unobserved
def gather_numbers(numbers: list[float]) -> list[list[float]]:
    """Return every rank's numbers, in one collective."""
    own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    everyone = own.new_empty(world_size(), len(own))
    dist.all_gather(list(everyone), own, group=_group())
    return everyone.tolist()  # type: ignore[no-any-return]


@unobserved
def gather_objects(own: T) -> list[T]:
    """Return every rank's object. This is for a step that has failed."""
    everyone: list[Any] = [None] * world_size()
    dist.all_gather_object(everyone, own, group=_group())
    return everyone


def shards_of(x: torch.Tensor) -> int:
    """Return among how many ranks a tensor's elements are divided."""
    if not is_dtensor(type(x)):
        return 1
    return _shards(x.device_mesh.shape, x.placements)


@functools.lru_cache(64)
def _shards(mesh: tuple[int, ...], placements: tuple[Any, ...]) -> int:
    count = 1
    for size, placement in zip(mesh, placements, strict=True):
        count *= 1 if placement.is_replicate() or placement.is_partial() else size
    return count


class OwnGradients:
    """Reads this rank's gradients before they are reduced, after which every rank has the NaN.

    The results are looked at only if the step fails. DDP reduces copies, and writes them back when
    the backward pass ends, and FSDP never writes back, so the gradients can wait and be read
    together. One that is a view of DDP's bucket is reduced in place, and must be read at once.
    """

    def __init__(self, name_of: Callable[[torch.Tensor], str | None], undo: Undo) -> None:
        self._name_of, self._undo = name_of, undo
        self._hooked: ByOwner[bool] = ByOwner()
        self._names: ByOwner[str] = ByOwner()
        self._collector: Collector | None = None
        self._in_place: set[int] = set()

    def has_hooks(self) -> bool:
        """Whether any parameter has been covered."""
        return bool(self._hooked)

    def cover(self, leaves: list[torch.Tensor]) -> None:
        """Add a hook to each parameter that has none yet."""
        for x in leaves:
            if isinstance(x, torch.nn.Parameter) and x.requires_grad and not self._hooked.get(x):
                self._hooked.put(x, True)
                hook = functools.partial(outside, weakly(self._note))
                self._undo.register(x.register_post_accumulate_grad_hook, hook)

    def start(self, maybe_in_place: list[torch.Tensor]) -> None:
        """Begin a backward pass. Only a gradient that is there already can be such a view."""
        self._collector = Collector()
        self._in_place = {id(x) for x in maybe_in_place if x.grad is not None}

    def finish(self) -> Summaries:
        """End a backward pass, and return its gradients in the order in which they were made."""
        collector, self._collector = self._collector, None
        return Summaries() if collector is None else collector.finish()

    def _note(self, parameter: torch.Tensor) -> None:
        if (collector := self._collector) is None or parameter.grad is None:
            return
        if collector.is_empty():
            private.at_end_of_backward(collector.launch)
        if (name := self._names.get(parameter)) is None:
            # Only now is a parameter that FSDP has gathered in its place in the model.
            name = self._name_of(parameter) or f"#{id(parameter)}"
            self._names.put(parameter, name)
        collector.add(name, parameter.grad)
        if id(parameter) in self._in_place:
            collector.launch()


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Return a function that calls a method without keeping its object alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return call
