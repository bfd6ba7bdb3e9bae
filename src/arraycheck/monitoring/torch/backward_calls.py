"""Being told of each call of ``backward()``, and of the loss that it starts from.

PyTorch has no hook for that. A hook on a gradient is not given the loss, and the loss matters: one
that is NaN may have finite gradients, as a mean over no labels does. So while a monitor is open,
`torch.autograd.backward`, which `Tensor.backward` calls, is replaced by a wrapper around it.
"""

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ...adapters.torch import private
from ...adapters.torch.backward_threads import tracker
from ...adapters.torch.uncompiled import outside
from ...instrument.operands import flatten


class Subscriber(Protocol):
    """What is told."""

    def before_backward(self, roots: list[torch.Tensor]) -> Callable[[], None] | None:
        """Prepare for a backward pass, and return what to call if it ends without an error."""


# By id. They are weak so that a monitor goes with its optimizer, even if it was never closed.
_subscribers: dict[int, weakref.ref[Subscriber]] = {}
_installed: list[Any] = []  # our wrapper, while it may be called
_calling: set[int] = set()  # the threads that are in it

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_subscribers.clear)


def subscribe(subscriber: Subscriber) -> None:
    """Tell it of every backward pass, until it unsubscribes or is collected."""
    key = id(subscriber)
    _subscribers[key] = weakref.ref(subscriber, lambda _: unsubscribe(key))
    if not _installed:
        _installed.append(_wrap(torch.autograd.backward))
        torch.autograd.backward = _installed[0]


def unsubscribe(key: int) -> None:
    """Stop telling the subscriber with this id. After the last, put PyTorch's function back."""
    _subscribers.pop(key, None)
    # If another tool has wrapped ours since, ours must stay. With no subscriber it does nothing.
    if not _subscribers and _installed and torch.autograd.backward is _installed[0]:
        torch.autograd.backward = _installed.pop().__wrapped__


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        endings = outside(_before, tensors)
        if not endings:
            return original(tensors, *args, **kwargs)
        _calling.add(threading.get_ident())
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            _calling.discard(threading.get_ident())
        for ending in endings:
            outside(ending)
        return result

    # The compiler leaves this frame alone, and may still compile what autograd calls.
    wrapper = torch.compiler.disable(backward, recursive=False)
    wrapper.__wrapped__ = original
    return wrapper  # type: ignore[no-any-return]


def _before(tensors: Any) -> list[Callable[[], None]]:
    # A reentrant checkpoint calls backward inside backward, and a tensor subclass calls it twice.
    if tracker.is_bw or threading.get_ident() in _calling or is_capturing():
        return []
    roots = [x for x in flatten(tensors) if isinstance(x, torch.Tensor)]
    alive = [reference() for reference in list(_subscribers.values())]
    endings = [one.before_backward(roots) for one in alive if one is not None]
    return [ending for ending in endings if ending is not None]


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that tensors have no values yet."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def leaves_below(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors whose gradients a backward pass accumulates, in the order that it does.

    Under FSDP these are not the optimizer's parameters but their gathered copies.
    """
    waiting = [x.grad_fn for x in roots if x.grad_fn is not None]
    # Nodes run from the last made to the first, so a gradient is complete at its earliest reader.
    readers: dict[Any, float] = dict.fromkeys(waiting, math.inf)
    while waiting:
        node = waiting.pop()
        for below, _ in node.next_functions:
            if below is not None:
                if below not in readers:
                    waiting.append(below)
                readers[below] = min(readers.get(below, math.inf), private.number_of(node))
    ordered = sorted(readers, key=readers.__getitem__, reverse=True)
    leaves = (getattr(node, "variable", None) for node in ordered)
    return [x for x in leaves if isinstance(x, torch.Tensor)]
