"""Being told of each step of any PyTorch optimizer, and reading its weights."""

import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...adapters.torch import private
from ...adapters.torch.uncompiled import outside
from ...core.locations import is_internal, is_ours
from ...core.undo import Undo
from . import distributed


def listen(before: Callable[[Any], None], after: Callable[[Any], None], undo: Undo) -> None:
    """Call two functions with the optimizer, around each step, until `undo` is run.

    An optimizer may wrap others or call its base class's `step`. Only the outer step is reported.
    """
    outer: list[int] = []  # the id of the optimizer whose step is running

    def enter(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        if not (outer and is_inside_step()):  # a step that raised has left its entry behind
            outer[:] = [id(optimizer)]
            before(optimizer)

    def leave(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        if outer == [id(optimizer)]:
            outer.clear()
            after(optimizer)

    undo.register(register_optimizer_step_pre_hook, lambda *args: outside(enter, *args))
    undo.register(register_optimizer_step_post_hook, lambda *args: outside(leave, *args))


def is_inside_step(which: object = None) -> bool:
    """Whether the `step` of an optimizer, or of any, is on the stack.

    In a hook, the step that the hook is called for is not.
    """
    return any(
        frame.f_code.co_name == "step"
        and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
        and (which is None or frame.f_locals["self"] is which)
        for frame, _ in traceback.walk_stack(None)
    )


def outside_compiled_calls(action: Callable[[], None]) -> bool:
    """Call `action` now, or else as the compiled function that is running returns.

    Such a function restores PyTorch's dispatch keys when it returns. A dispatch mode that was
    pushed inside it would see nothing, and one that was popped would break the next operation.
    Return False if there is no way to wait, because a profiler is running.
    """
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = itertools.dropwhile(lambda frame: is_internal(frame.f_code.co_filename), stack)
    wrappers = [
        frame
        for frame in callers
        if is_internal(frame.f_code.co_filename) and not is_ours(frame.f_code.co_filename)
    ]
    if not wrappers:
        action()
        return True
    if sys.getprofile() is not None:
        return False

    def on_event(frame: FrameType, event: str, arg: object) -> None:
        if event == "return" and frame is wrappers[-1]:
            sys.setprofile(None)
            action()

    sys.setprofile(torch.compiler.disable(on_event))
    return True


def weights_of(optimizer: torch.optim.Optimizer) -> list[tuple[str, torch.Tensor]]:
    """Return this rank's part of each weight, with a name."""
    return [(name, local_part(x)) for name, x in _named(optimizer)]


def gradients_of(optimizer: torch.optim.Optimizer) -> list[tuple[str, torch.Tensor]]:
    """Return this rank's part of each gradient, unless loss scaling may yet skip the step."""
    if hasattr(optimizer, "found_inf"):  # `GradScaler` sets it on a fused optimizer
        return []
    named = _named(optimizer)
    return [
        (f"the gradient of {name}", local_part(x.grad)) for name, x in named if x.grad is not None
    ]


def _named(optimizer: torch.optim.Optimizer) -> list[tuple[str, torch.Tensor]]:
    named: list[tuple[str, torch.Tensor]] = []
    for group in optimizer.param_groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for name, x in zip(names, group["params"], strict=False):
            named.append((name or f"parameter {len(named)}", x))
    return named


def local_part(x: Any) -> Any:
    """Return this rank's shard of a DTensor, and anything else as it is."""
    return private.local_shard(x) if distributed.is_dtensor(type(x)) else x
