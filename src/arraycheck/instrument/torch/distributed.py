"""Keeping one rank's replay from communicating, which would pair it with its peers' next step.

`guard` replays a call only on the rank whose result was bad, while the others go on. DDP can be
bypassed, since each rank has all the weights. FSDP cannot, so its replay is refused.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel

from ...core.undo import Undo
from ...tracing.hooks import CannotReplayError
from ..operands import map_leaves

_FSDP_CLASSES = ("FSDPModule", "FullyShardedDataParallel")


def is_dtensor(cls: type) -> bool:
    """Whether `cls` is DTensor or a subclass, any of whose operations may communicate."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(cls, module.DTensor)


def keep_local(objects: list[Any], undo: Undo) -> str | None:
    """Have DDP's wrappers among `objects` only call their modules, and refuse any other wrapper.

    `no_sync` would not do: a forward pass still broadcasts buffers, and once the order of buckets.
    A wrapper must be stopped before its own hooks run, or it would be left halfway through a step.
    """
    wrappers = [x for x in objects if isinstance(x, DistributedDataParallel)]
    for wrapper in wrappers:
        if wrapper.static_graph:
            msg = "DDP with static_graph=True counts the backward passes of this rank"
            raise CannotReplayError(msg)
        attributes = vars(wrapper)
        # Run in reverse: remove our `forward`, then put back the instance's own if it had one.
        undo.add(attributes.update, {k: v for k, v in attributes.items() if k == "forward"})
        undo.add(attributes.pop, "forward", None)
        attributes["forward"] = local_forward(wrapper)

    def refuse(module: torch.nn.Module, args: object) -> None:
        if threading.get_ident() != thread:
            return
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and isinstance(module, tuple(getattr(fsdp, n) for n in _FSDP_CLASSES)):
            msg = (
                "FSDP gathers the weights from every rank, and this rank alone must not ask for "
                "them; call locate on all ranks together, or use watch"
            )
            raise CannotReplayError(msg)
        if isinstance(module, DistributedDataParallel) and module not in wrappers:
            msg = "the function calls a DDP model that was not found among what it has captured"
            raise CannotReplayError(msg)

    thread = threading.get_ident()
    undo.register(modules.register_module_forward_pre_hook, refuse)
    return "DDP's all-reduce" if wrappers else None


def local_forward(wrapper: DistributedDataParallel) -> Callable[..., Any]:
    """Return a `forward` that moves the inputs to DDP's device and calls the wrapped module."""

    def to_device(x: object) -> Any:
        if not (wrapper.device_ids and isinstance(x, torch.Tensor)):
            return x
        return x.to(torch.device(wrapper.device_type, wrapper.device_ids[0]))

    return lambda *args, **kwargs: wrapper.module(
        *map_leaves(args, to_device), **map_leaves(kwargs, to_device)
    )
