"""Checking a tensor's gradient, through autograd's hooks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.weak

from ...measuring import stats
from ...reporting.check import act
from ...reporting.options import Options
from ...reporting.site import Site

_VIEWS = (
    *("Alias", "AsStrided", "Diagonal", "Expand", "Permute", "ReshapeAlias", "Select", "Slice"),
    *("Squeeze", "TBackward", "Transpose", "Unfold", "Unsqueeze", "View"),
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
        _hook_once(x, check)
    return x


def _hook_intermediate(x: Any, check: Callable[[Any], None]) -> None:
    """Watch `x`; and if it is a view, its base, where the gradient goes if `x` is written to."""
    seen = False

    def on_view(gradient: Any) -> None:
        nonlocal seen
        seen = True
        check(gradient)

    x.register_hook(on_view)
    node, slot = x.grad_fn, None
    while node is not None and node.name().startswith(_VIEWS):
        node, slot = node.next_functions[0]

    def on_base(gradients: Any) -> None:
        nonlocal seen
        bypassed, seen = not seen, False
        if bypassed:
            check(gradients[slot])

    if slot is not None and node is not None and node.next_functions:
        node.register_prehook(on_base)


_waiting = torch.utils.weak.WeakIdKeyDictionary()


def _hook_once(leaf: Any, check: Callable[[Any], None]) -> None:
    """Watch a leaf for its next gradient, in place of any probe that is still waiting for one."""
    if leaf in _waiting:
        _waiting[leaf].remove()

    def once(gradient: Any) -> None:
        handle.remove()
        check(gradient)

    handle = _waiting[leaf] = leaf.register_hook(once)
