"""Standing between an optimizer and its update, and dropping the update when told to.

A hook cannot cancel `Optimizer.step`. But an optimizer passes over a parameter that has no
gradient, with its weight decay and its count of steps. So an update is dropped by hiding the
gradients until the step returns. To a scheduler and to a loss scaler, the step has still been made.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ...adapters.torch.uncompiled import outside
from ...core.undo import Undo
from ...instrument.torch.optimizers import is_inside_step
from .backward_calls import is_capturing

_gated: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer behind Accelerate's or Lightning's, which run no hooks themselves."""
    while "param_groups" not in getattr(optimizer, "__dict__", ()):
        inner = getattr(optimizer, "optimizer", optimizer)
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return what it updates now. Groups may be added at any time."""
    return [x for group in optimizer.param_groups for x in group["params"]]


def has_gate(optimizer: torch.optim.Optimizer) -> bool:
    """Whether some monitor has attached this optimizer."""
    return optimizer in _gated


class Gate:
    """The hooks on one optimizer.

    `allows` is asked when the gradients are complete, and is told whether it has been asked before
    in this step.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        allows: Callable[[bool], bool],
        undo: Undo,
    ) -> None:
        self._optimizer, self._allows = optimizer, allows
        self._depth = 0  # a subclass's step may call that of its base class, which has hooks too
        self._has_asked = self._is_dropped = False
        self._restore = Undo()
        self._rewind: Callable[[], None] | None = None
        undo.add(_gated.discard, optimizer)
        _gated.add(optimizer)
        undo.register(optimizer.register_step_pre_hook, lambda *x: outside(self._enter, *x))
        undo.register(optimizer.register_step_post_hook, lambda *x: outside(self._leave))

    def _enter(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depth and is_inside_step(self._optimizer):
            self._depth += 1
            return None
        if is_capturing():
            msg = (
                "a monitor cannot check an update that is captured in a CUDA graph; close it, and "
                "pass the loss and the gradients to observe after each replay of the graph"
            )
            raise RuntimeError(msg)
        self._restore = Undo()  # a step that raised may have left entries, which are stale
        self._depth, self._has_asked, self._is_dropped, self._rewind = 1, False, False, None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._ask()
            return None
        if isinstance(self._optimizer, torch.optim.LBFGS):
            self._rewind = _rewinder(self._optimizer)
        checked = self._checked(closure)
        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, kwargs | {"closure": checked}

    def _checked(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap the function that computes the gradients inside the step, perhaps many times."""
        results: list[Any] = []

        @functools.wraps(closure, updated=())
        def checked() -> Any:
            if not self._is_dropped:
                results[:] = [closure()]
                outside(self._ask)
            return results[0]

        return checked

    def _ask(self) -> None:
        again, self._has_asked = self._has_asked, True
        try:
            self._is_dropped = not self._allows(again)
        except BaseException:
            self._is_dropped, self._depth = True, 1
            self._leave()
            raise
        if self._is_dropped:
            for x in parameters_of(self._optimizer):
                self._restore.add(setattr, x, "grad", x.grad)
                x.grad = None

    def _leave(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._restore.run()
            rewind, self._rewind = self._rewind, None
            if self._is_dropped and rewind is not None:
                rewind()


def _rewinder(optimizer: torch.optim.LBFGS) -> Callable[[], None]:
    """Return what takes back a step of L-BFGS, which moves the weights between its evaluations."""
    weights = [(x, x.detach().clone()) for x in parameters_of(optimizer)]
    # It appends to its lists and never writes to their tensors, so those need no copies.
    state = {
        x: {k: v.clone() if isinstance(v, torch.Tensor) else copy.copy(v) for k, v in own.items()}
        for x, own in optimizer.state.items()
    }

    def rewind() -> None:
        for x, earlier in weights:
            x.detach().copy_(earlier)
        optimizer.state.clear()
        optimizer.state.update(state)

    return rewind


def around_scaled_steps(
    scaler: Any, block: Callable[[Any], AbstractContextManager[None]], undo: Undo
) -> None:
    """Run each `scaler.step` in a block that is given the optimizer. A scaler has no hooks."""
    attributes, step = vars(scaler), _ScaledStep(scaler, block)

    def remove(earlier: dict[str, Any]) -> None:
        step.block = lambda _: nullcontext()
        if attributes.get("step") is step:  # or something else has wrapped ours since
            del attributes["step"]
            attributes.update(earlier)

    undo.add(remove, {key: x for key, x in attributes.items() if key == "step"})
    attributes["step"] = step


class _ScaledStep:
    def __init__(self, scaler: Any, block: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._scaler, self._step, self.block = scaler, scaler.step, block

    def __call__(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            outside(lambda: stack.enter_context(self.block(unwrapped(optimizer))))
            return self._step(optimizer, *args, **kwargs)

    # The compiler leaves this frame alone, and may still compile the optimizer.
    __call__ = torch.compiler.disable(__call__, recursive=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave a copy or a pickle of the scaler with the method of its class."""
        return functools.partial, (type(self._scaler).step, self._scaler)
