"""Following a batch's rows through a replay, to say in which of them a NaN began.

Shapes alone would not do, since a hidden size or a sequence may be as long as the batch. So each
piece of memory that is computed from the batch gets the distance between its rows. A view then
needs no rule: the batch is on whichever axis has that stride. An operation passes the axis on to
its output, unless it sums over it or reorders it. Where in doubt, no rows are named.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...instrument.torch.hooks import HOOKS
from ...tracing.hooks import OpCall
from ...tracing.memory import ByOwner

_PRODUCTS = frozenset("mm addmm bmm baddbmm mv addmv".split())
_REORDERING = frozenset("index index_select gather roll flip take embedding".split())


class RowAxis(NamedTuple):
    """The axis that has the rows. Each row is `span` indices long, as after a flatten."""

    axis: int
    span: int


class Rows:
    """Knows which tensors have the rows of one batch."""

    def __init__(self) -> None:
        self.size = 0
        self._strides: ByOwner[int] = ByOwner()  # in bytes

    def start_from(self, tensors: Sequence[Any]) -> None:
        """Take the first axis of these tensors for the rows, if it is as long as the first's."""
        for x in tensors:
            if isinstance(x, torch.Tensor) and x.ndim and not x.is_nested:
                self.size = self.size or len(x)
                if len(x) == self.size:
                    self._put(x, RowAxis(0, 1))

    def _put(self, x: torch.Tensor, where: RowAxis) -> None:
        owner, layout = HOOKS.memory(x)
        if layout is not None and where.axis < len(layout.shape):
            self._strides.put(owner, layout.strides[where.axis] * where.span)

    def axis_of(self, x: object) -> RowAxis | None:
        """Return where a tensor has the rows, if it has them all."""
        if not isinstance(x, torch.Tensor):
            return None
        owner, layout = HOOKS.memory(x)
        stride = self._strides.get(owner)
        if layout is None or not stride:
            return None
        for axis, (length, step) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            if step and stride % step == 0 and length % (stride // step * self.size) == 0:
                return RowAxis(axis, stride // step)
        return None

    def note(self, call: OpCall, outputs: Sequence[Any]) -> None:
        """Pass the rows on from an operation's operands to its new outputs."""
        for position, x in enumerate(call.operands):
            if (where := self.axis_of(x)) is not None:
                for output in outputs:
                    if isinstance(output, torch.Tensor) and self.axis_of(output) is None:
                        axis = _axis_in_output(call, position, where.axis, output)
                        if axis is not None and output.shape[axis] == x.shape[where.axis]:
                            self._put(output, where._replace(axis=axis))

    def having(self, x: torch.Tensor, marked: torch.Tensor) -> tuple[int, ...] | None:
        """Return the rows of `x` in which a mask of its shape has a True."""
        if (where := self.axis_of(x)) is None:
            return None
        along = marked.movedim(where.axis, 0).reshape(x.shape[where.axis], -1).any(1)
        rows = along.view(-1, self.size, where.span).any(2).any(0)
        return tuple(rows.nonzero().flatten().tolist())


def _axis_in_output(call: OpCall, position: int, axis: int, output: torch.Tensor) -> int | None:
    """Return the axis of an output that stands for an axis of an operand, if one does."""
    x, extra = call.operands[position], output.ndim - call.operands[position].ndim
    if output.is_nested or (call.op in _REORDERING and position == 0 and axis == 0):
        return None
    if call.op in _PRODUCTS:
        tensors = [i for i, y in enumerate(call.operands) if isinstance(y, torch.Tensor)]
        summed = {tensors[-2]: x.ndim - 1, tensors[-1]: max(x.ndim - 2, 0)}
        if position in summed:
            return None if axis == summed[position] or axis >= output.ndim else axis
    if call.elementwise or call.op in _PRODUCTS:
        return axis + extra if extra >= 0 else None  # broadcasting aligns the last axes
    if call.op == "convolution_backward":  # the weight's gradient has as many axes as the input's
        return axis if output.shape == call.operands[1].shape != call.operands[2].shape else None
    if extra == 0 or (extra > 0 and output.shape[: x.ndim] == x.shape):
        return axis
    if extra > 0:
        return 0 if axis == 0 and list(output.shape).count(len(x)) == 1 else None
    # A reduction. Its axes, if it names any, are its first integer argument.
    arguments = call.invocation(call.operands).args[1:] if call.invocation else ()
    given = next((a for a in arguments if isinstance(a, list)), None) or arguments[:1]
    axes = {a % x.ndim for a in given if type(a) is int}
    if len(axes) == -extra:
        return None if axis in axes else axis - sum(a < axis for a in axes)
    is_unambiguous = list(x.shape).count(x.shape[axis]) == 1 and axis < output.ndim
    return axis if is_unambiguous else None
