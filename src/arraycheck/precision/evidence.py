"""What is known of the step that is blamed, and questions about it that several causes ask."""

import dataclasses
import functools
import heapq
from collections.abc import Iterator

import numpy as np

from ..core.blocks import HostArray
from ..instrument.widening import REFERENCE, bits_of, is_float
from ..tracing import frames
from ..tracing.values import ElementIndex
from .errors import as_wide
from .lockstep import Lockstep, Values
from .program import Step, View
from .replay import compute, to_host
from .trail import Hop

# One name for what the libraries spell differently.
_SPELLINGS = {
    name: common
    for common, names in {
        "add": "add_any addcmul addcdiv lerp",
        "sub": "subtract rsub",
        "mul": "multiply",
        "div": "divide true_divide",
        "pow": "power integer_pow square float_power",
        "sum": """add.reduce add.accumulate add.at add.reduceat reduce_sum cumsum nansum trace mean
            nanmean average index_add scatter_add scatter-add index_put trapezoid bincount""",
        "dot": """matmul mm bmm mv addmm addmv baddbmm linear dot_general einsum inner vdot vecdot
            tensordot convolve correlate convolution conv_general_dilated""",
        "prod": "multiply.reduce multiply.accumulate reduce_prod cumprod",
        "acos": "arccos",
        "asin": "arcsin",
        "mod": "remainder fmod rem",
        "sigmoid": "logistic expit",
        "norm": "vector_norm",
    }.items()
    for name in names.split()
}


def common_name(op: str) -> str:
    """Return an operation's name without what only one library adds to it."""
    stem = op.removeprefix("_foreach_").strip("_").removeprefix("linalg_")
    return _SPELLINGS.get(stem, stem)


def is_addition(hop: Hop) -> bool:
    """Whether a hop adds or subtracts numbers, element by element."""
    return common_name(hop.step.op) in ("add", "sub") and len(hop.elements) >= 2


def large_addend(hop: Hop) -> float:
    """Return the operand of an addition that is nearest in size to its result."""
    size = abs(hop.value)
    return min((own for own, _ in hop.elements.values()), key=lambda x: abs(abs(x) - size))  # type: ignore[no-any-return]


def small_addend(hop: Hop) -> float:
    """Return the size of what an addition adds to its `large_addend`, before it rounds."""
    return float(abs(abs(hop.unrounded) - abs(large_addend(hop))))


def loses_addend(hop: Hop) -> bool:
    """Whether an addition rounds away a good part of its smaller operand's digits."""
    return is_addition(hop) and hop.local > 0 and small_addend(hop) < abs(hop.value) / 16


def merged_neighbours(own: HostArray, exact: HostArray) -> tuple[float, ElementIndex]:
    """Return the largest share, along any axis, of distinct neighbours that became equal.

    Also return the index of one such element that was changed.
    """
    best: tuple[float, ElementIndex] = 0.0, (0,) * own.ndim
    for axis in range(own.ndim):
        distinct = np.diff(exact, axis=axis) != 0
        merged = distinct & (np.diff(as_wide(own), axis=axis) == 0)
        if merged.any() and (share := merged.sum() / distinct.sum()) > best[0]:
            index = list(map(int, np.unravel_index(merged.argmax(), merged.shape)))
            index[axis] += int(own[tuple(index)] == exact[tuple(index)])
            best = float(share), tuple(index)
    return best


@dataclasses.dataclass
class Evidence:
    """A trail, and the hop on it that is blamed."""

    runs: Lockstep
    hops: list[Hop]
    position: int
    positions: list[int]  # of all the hops of the same expression
    digits: float  # that the expression lost
    total: float  # the digits lost on the whole trail
    revealed_by: Hop | None = None  # the later hop that amplified the loss, if that is not blamed

    @property
    def hop(self) -> Hop:
        """The hop that is blamed."""
        return self.hops[self.position]

    @property
    def name(self) -> str:
        """The `common_name` of its operation."""
        return common_name(self.hop.step.op)

    @property
    def function(self) -> str | None:
        """The library's function that the operation is a part or the derivative of, if known."""
        function = self.hop.step.where.derivative_of
        return None if function in (None, frames.CUSTOM_RULE) else function

    @property
    def op(self) -> str:
        """The operation, by its library's name."""
        return self.hop.step.op

    @property
    def phase(self) -> str:
        """``"backward"`` if the operation is part of a derivative, and else ``"forward"``.

        JAX computes parts of derivatives in the forward pass, such as the ``1 - y`` of `tanh`. They
        follow the function's own operation at its place in the source, and go from there straight
        to the backward pass.
        """
        where = self.hop.step.where
        before = self.earlier()[:1]
        if not (where.linearized and before and before[0].step.where.line() == where.line()):
            return where.phase
        computing = (hop for hop in self.hops[self.position :] if not hop.step.only_moves())
        elsewhere = (hop for hop in computing if hop.step.site() != self.hop.step.site())
        return next(elsewhere, self.hop).step.where.phase

    @functools.cached_property
    def values(self) -> Values:
        """The operands and outputs of its step."""
        return self.runs.values(self.hop.number)

    def onward(self) -> Iterator[Hop]:
        """Yield the hops from the blamed one to the result, without copies and repetitions."""
        seen = set()
        for hop in self.hops[self.position :]:
            key = hop.step.op, hop.step.where.frames[:1]
            if hop is self.hop or not (hop.step.only_moves() or key in seen):
                seen.add(key)
                yield hop

    def earlier(self) -> list[Hop]:
        """Return the hops before the blamed one that compute, the nearest first."""
        before = reversed(self.hops[: self.position])
        return [hop for hop in before if not (hop.step.only_moves() or hop.step.narrows())]

    def rounded_to(self) -> str:
        """Return the narrower of the blamed hop's type and that of the hop that it amplifies."""
        dtypes = [hop.dtype for hop in (self.hop, *self.earlier()[:1]) if is_float(hop.dtype)]
        return min(dtypes, key=bits_of, default="float32")

    def ancestors(self, count: int, position: int | None = None) -> list[int]:
        """Return the numbers of the nearest steps that lead to the blamed one, or to an operand."""
        program, hop = self.runs.program, self.hop
        operands = hop.step.operands if position is None else [hop.step.operands[position]]
        found: list[int] = []
        pending: list[tuple[int, int]] = []  # by distance, and then the latest first
        number, depth = hop.number, 0
        while len(found) < count:
            for view in operands:
                writer = program.last_writer(view, number) if type(view) is View else None
                if writer is not None:
                    heapq.heappush(pending, (depth + 1, -writer))
            while pending and -pending[0][1] in found:
                heapq.heappop(pending)
            if not pending:
                break
            depth, negated = heapq.heappop(pending)
            number, operands = -negated, program.steps[-negated].operands
            found.append(number)
        return found

    def makers(self, position: int) -> list[str]:
        """Name the last few operations that computed an operand, the nearest first."""
        steps = [self.runs.program.steps[number] for number in self.ancestors(12, position)]
        computing = [step for step in steps if not (step.only_moves() or step.narrows())]
        return list(map(_name_of, computing[:4]))

    def arrays(self, number: int | None = None) -> list[HostArray]:
        """Return the arrays of floats that the blamed step, or another, was given, in float64."""
        number = self.hop.number if number is None else number
        step, values = self.runs.program.steps[number], self.runs.values(number)
        pairs = zip(step.operands, values.wide_operands, strict=True)
        return [as_wide(to_host(v, x)) for v, x in pairs if type(v) is View and is_float(v.dtype)]

    def multiplies_by_itself(self, number: int) -> bool:
        """Whether a step multiplies a matrix by its own transpose."""
        arrays = [x for x in self.arrays(number) if x.ndim == 2]
        return len(arrays) == 2 and any(
            np.array_equal(arrays[0], x) for x in (arrays[1], arrays[1].T)
        )

    def sum_of_magnitudes(self) -> float:
        """Return what a sum or a product of matrices gives for the magnitudes of its operands."""
        step, hop = self.hop.step, self.hop
        operands = [
            abs(x) if type(view) is View and view.dtype.startswith(("float", "bfloat")) else x
            for view, x in zip(step.operands, self.values.wide_operands, strict=True)
        ]
        view = step.outputs[hop.slot]
        assert view is not None
        return float(abs(to_host(view, compute(step, operands, REFERENCE)[hop.slot])[hop.index]))


def _name_of(step: Step) -> str:
    """Return a step's `common_name`, which for the product of an array with itself is a power's."""
    name = common_name(step.op)
    views = step.views()
    return "pow" if name == "mul" and len(views) == 2 and views[0] == views[1] else name
