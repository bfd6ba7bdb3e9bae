"""Checking a tensor's gradient, through autograd's hooks."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.utils.weak

from ...measuring import stats
from ...reporting.check import act
from ...reporting.options import Options
from ...reporting.site import Site
from .tensors import storage_of

# How the names of autograd's nodes for views start. The first kind keeps the elements' order.
_RESHAPES = ("Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "ViewBackward")
_VIEWS = (
    *_RESHAPES,
    "AsStrided",
    "Conj",
    "Expand",
    "Permute",
    "Select",
    "Slice",
    "TBackward",
    "Transpose",
    "Unfold",
    "View",
)


def tap(x: Any, name: str | None, site: Site, options: Options, *, replaceable: bool) -> Any:
    """Return `x` or an alias of it, such that its gradient is checked in this graph."""
    tracked = _tracked(x)
    if not (tracked.requires_grad and torch.is_grad_enabled()):
        return x

    def check(gradient: Any) -> None:
        if gradient is not None:
            act(stats(gradient, name), gradient, site, options)

    if tracked.grad_fn is not None:
        _hook_intermediate(tracked, check)
    elif replaceable and x.layout == torch.strided:
        x = x.view_as(x)  # a hook on the leaf itself would outlast the graph
        _tracked(x).register_hook(check)
    else:
        _hook_leaf(tracked, check, (name, site, options))
    return x


def _tracked(x: Any) -> Any:
    """Return the tensor that autograd knows: under `vmap`, the whole batch."""
    while not x.requires_grad and (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        x = inner
    return x


def _hook_intermediate(x: Any, check: Callable[[Any], None]) -> None:
    """Watch `x`; and if it views all of a base, that too, where a write sends the gradient."""
    shape, size = x.shape, x.numel() * x.element_size()
    node, slot, in_order = x.grad_fn, None, True
    while node is not None and node.name().startswith(_VIEWS):
        in_order &= node.name().startswith(_RESHAPES)
        node, slot = node.next_functions[0]
    if slot is None or node is None or not node.next_functions:
        x.register_hook(check)
        return
    seen: list[Any] = []  # while it is held, autograd adds nothing to it in place

    def on_view(gradient: Any) -> None:
        seen[:] = [] if gradient is None else [torch.func.debug_unwrap(gradient).detach()]
        check(gradient)

    def on_base(gradients: Any) -> None:
        share, gradient = seen.pop() if seen else None, gradients[slot]
        if gradient is None or gradient.numel() * gradient.element_size() != size:
            return
        if share is None or _has_more(torch.func.debug_unwrap(gradient), share):
            check(gradient.reshape(shape) if in_order else gradient)

    x.register_hook(on_view)
    node.register_prehook(on_base)


def _has_more(total: Any, share: Any) -> bool:
    """Whether a gradient has a NaN or Inf that the share of it which was checked has not."""
    storage = storage_of(total)
    if storage is not None and storage is storage_of(share):
        return False
    return not stats(total).ok and stats(share).ok


# By leaf, the probes that watch it, and whether each has seen a gradient.
_watching = torch.utils.weak.WeakIdKeyDictionary()


def _hook_leaf(leaf: Any, check: Callable[[Any], None], probe: Hashable) -> None:
    """Watch a leaf's next gradient, and all that are added to it, with one hook for a probe."""
    fired = _watching.setdefault(leaf, {})
    hooked, fired[probe] = probe in fired, False
    if hooked:
        return
    owner = weakref.ref(leaf)

    def finish() -> None:
        for handle in handles:
            handle.remove()
        del fired[probe]

    def on_share(gradient: Any) -> None:
        if fired[probe] and getattr(owner(), "grad", None) is None:
            finish()
        else:
            fired[probe] = True
            check(gradient)

    def on_shard(shard: Any) -> None:
        if not fired[probe]:
            finish()
            check(shard.grad)

    handles = [leaf.register_hook(on_share)]
    if hasattr(leaf, "device_mesh"):  # FSDP differentiates a gathered copy, and then calls these
        handles.append(leaf.register_post_accumulate_grad_hook(on_shard))
