"""Checking a tensor's gradient, through autograd's hooks."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.utils.weak

from ...measuring import stats
from ...reporting.check import act
from ...reporting.options import Options
from ...reporting.site import Site

# How the names of autograd's nodes for views start. The first kind keeps the elements' order.
_RESHAPES = ("Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "ViewBackward")
_VIEWS = (
    *_RESHAPES,
    "Conj",
    "Expand",
    "Permute",
    "Select",
    "Slice",
    "TBackward",
    "Transpose",
    "View",
)


def tap(x: Any, name: str | None, site: Site, options: Options, *, replaceable: bool) -> Any:
    """Return `x` or an alias of it, such that its gradient is checked in this graph."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x

    def check(gradient: Any) -> None:
        if gradient is not None:
            act(stats(gradient, name), gradient, site, options)

    if x.grad_fn is not None:
        _hook_intermediate(x, check)
    elif replaceable and x.layout == torch.strided:
        x = x.view_as(x)  # a hook on the leaf itself would outlast the graph
        x.register_hook(check)
    else:
        _hook_once(x, check, (name, site, options))
    return x


def _hook_intermediate(x: Any, check: Callable[[Any], None]) -> None:
    """Watch `x`; and if it views all of a base, that too, where a write sends the gradient."""
    seen, shape, size = False, x.shape, x.numel() * x.element_size()

    def on_view(gradient: Any) -> None:
        nonlocal seen
        seen = True
        check(gradient)

    x.register_hook(on_view)
    node, slot, in_order = x.grad_fn, None, True
    while node is not None and node.name().startswith(_VIEWS):
        in_order &= node.name().startswith(_RESHAPES)
        node, slot = node.next_functions[0]

    def on_base(gradients: Any) -> None:
        nonlocal seen
        bypassed, seen, gradient = not seen, False, gradients[slot]
        if bypassed and gradient is not None and gradient.numel() * gradient.element_size() == size:
            check(gradient.reshape(shape) if in_order else gradient)

    if slot is not None and node is not None and node.next_functions:
        node.register_prehook(on_base)


_waiting = torch.utils.weak.WeakIdKeyDictionary()


def _hook_once(leaf: Any, check: Callable[[Any], None], probe: Hashable) -> None:
    """Watch a leaf for its next gradient, unless the same probe is still waiting for one."""
    waiting = _waiting.setdefault(leaf, set())
    if probe in waiting:
        return

    def once(gradient: Any) -> None:
        handle.remove()
        waiting.discard(probe)
        check(gradient)

    waiting.add(probe)
    handle = leaf.register_hook(once)
