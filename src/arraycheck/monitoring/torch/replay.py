"""The tape on which a failed step is run again, and the search for its origin.

The search starts as early in the step as a NaN shows: at a loss, or else at the first gradient that
autograd hands to a parameter. That is before a reduction, so a rank that only received the NaN
finds nothing there, and before clipping, which spreads it over all the gradients.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...adapters.torch.unobserved import unobserved
from ...core.stats import Stats
from ...core.undo import Undo
from ...instrument.torch.distributed import is_dtensor
from ...instrument.torch.hooks import HOOKS
from ...instrument.torch.optimizers import local_part
from ...reporting.check import check_override
from ...reporting.options import resolve
from ...tracing import frames, session, values
from ...tracing.call_state import Leaf
from ...tracing.hooks import Hooks, OpCall, describe_fault
from ...tracing.locate.provenance import BadInput, KeptOperand, Lead, Node, OpOutput, Provenance
from ...tracing.locate.starts import Searches
from ...tracing.locate.tape import Tape
from ...tracing.origin import Origin
from ...tracing.repro.api import blamed_hop, with_repro
from .backward_calls import leaves_below
from .model import Model
from .rows import Rows

_MAX_OUTPUTS_WITH_ROWS = 2000  # by then a NaN has long been made, and is only being spread


class Stage(enum.IntEnum):
    """Where in a micro-batch something failed. An earlier stage is nearer to the cause."""

    FORWARD = 0
    BACKWARD = 1
    LATER = 2


class Located(NamedTuple):
    """What one rank's replay found."""

    when: tuple[int, Stage]  # the first is the micro-batch
    origin: Origin
    rows: tuple[int, ...] | None
    batch_size: int
    is_from_outside: bool  # its trail leads to something that is neither the batch nor the model's


class _RowTape(Tape):
    """A tape that also notes which rows of each output are not finite."""

    ignores_finite = False

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.rows = Rows()
        self.is_done = self.is_sharded = False
        self.bad_rows: dict[tuple[Node, int], dict[str, tuple[int, ...] | None]] = {}

    def wants(self) -> bool:
        return super().wants() and not self.is_done

    def keep(
        self, hooks: Hooks, arrays: Sequence[Any], copies: Container[int] = ()
    ) -> list[KeptOperand] | None:
        """Under FSDP, copy what is not the batch's: a weight's memory is freed after its use."""
        if not self.is_sharded:
            return super().keep(hooks, arrays, copies)
        weights = [
            isinstance(x, torch.Tensor) and at not in copies and self.rows.axis_of(x) is None
            for at, x in enumerate(arrays)
        ]
        kept = [hooks.copy(x) if copied else x for x, copied in zip(arrays, weights, strict=True)]
        return super().keep(hooks, kept, {i for i, x in enumerate(weights) if x or i in copies})

    def after(self, call: OpCall, outputs: Sequence[Any]) -> None:
        self.rows.note(call, outputs)
        super().after(call, outputs)

    def note_output(self, hooks: Hooks, x: Any, s: Stats, source: Provenance) -> None:
        super().note_output(hooks, x, s, source)
        if not isinstance(source, OpOutput) or len(self.bad_rows) >= _MAX_OUTPUTS_WITH_ROWS:
            return
        # Only an operation that adds to the bad elements can be the origin.
        before = max(
            (_counts(o.stats) for o in source.node.operands if o.stats is not None), default=(0, 0)
        )
        if _counts(s) != before and self.rows.axis_of(x) is not None:
            self.bad_rows[source.node, source.slot] = self.rows_by_kind(x)

    def rows_by_kind(self, x: torch.Tensor) -> dict[str, tuple[int, ...] | None]:
        """Return the rows that have a NaN, and those that have an Inf."""
        wide = x.detach().float() if x.element_size() == 1 else x.detach()
        return {"nan": self.rows.having(x, wide.isnan()), "inf": self.rows.having(x, wide.isinf())}


def _tensors_in(tree: object, name: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(tree, (list, tuple)):
        return [pair for i, x in enumerate(tree) for pair in _tensors_in(x, f"{name}.{i}")]
    return [(name, tree)] if isinstance(tree, torch.Tensor) else []


def _counts(s: Stats) -> tuple[int, int]:
    return s.num_nan, s.num_inf


class Replay:
    """One second run, on one rank. It lasts until `undo` is run."""

    def __init__(
        self, model: Model | None, weights: Mapping[str, torch.Tensor], undo: Undo
    ) -> None:
        self._model, self._weights, self._undo = model, weights, undo
        self._options = resolve(None)
        self._tape = tape = _RowTape(self._options.max_tape_bytes)
        self._input_rows: dict[str | None, dict[str, tuple[int, ...] | None]] = {}
        self._names = {id(x): name for name, x in weights.items()}
        self._arguments: set[str] = set()
        self._first_gradient: tuple[Lead, str] | None = None
        self._micro_batch = 0
        self.located: Located | None = None
        self.has_run = False  # a backward pass
        self.follows_gradients = True
        undo.add(tape.close)
        tape.is_sharded = any(is_dtensor(type(x)) for x in weights.values())
        state = dict(weights)
        if model is not None:
            tape.models = [model.root]
            state |= {model.clean(path): x for path, x in model.root.named_buffers()}
        self._note_inputs({name: local_part(x) for name, x in state.items()})
        # Casts that the first run has cached would hide an overflow in them from the tape.
        torch.clear_autocast_cache()
        check_override.set(lambda *_: None, undo)  # the loop's own checks have had their say
        HOOKS.listen(tape, undo)

    def fault(self) -> str | None:
        """Say what went wrong in arraycheck itself, if anything did."""
        return self._tape.fault

    @unobserved
    def begin(self, micro_batch: int, leaves: Mapping[str, Any]) -> None:
        """Note that a micro-batch with these arrays is about to run."""
        self._micro_batch, self._tape.rows = micro_batch, Rows()
        self._note_batch(leaves)

    @unobserved
    def note_arguments(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the model's arguments, which may not have come from the batch."""
        given = [(f"argument {i}", x) for i, x in enumerate(args)] + list(kwargs.items())
        leaves = {path: x for name, tree in given for path, x in _tensors_in(tree, name)}
        self._arguments.update(leaves)
        self._note_batch(leaves)

    def _note_batch(self, leaves: Mapping[str, Any]) -> None:
        tape = self._tape
        if not tape.rows.size:
            tape.rows.start_from(list(leaves.values()))
        tensors = {name: x for name, x in leaves.items() if isinstance(x, torch.Tensor)}
        new = {name: x for name, x in tensors.items() if tape.last_source(HOOKS, x) is None}
        self._note_inputs(new | {k: x for k, x in leaves.items() if k not in tensors})
        for name, x in new.items():
            if x.is_floating_point() and tape.last_source(HOOKS, x) is not None:
                self._input_rows[name] = tape.rows_by_kind(x)

    @unobserved
    def _note_inputs(self, leaves: Mapping[str, Any]) -> None:
        self._tape.note_inputs([Leaf((None, name), x, False) for name, x in leaves.items()])

    def before_backward(self, roots: list[torch.Tensor]) -> Callable[[], None] | None:
        """Look at the loss, and then at each gradient as it is made."""
        self.has_run = True
        for x in roots:
            self.examine({"the loss": x} if x.numel() == 1 else {}, Stage.FORWARD)
        if self.located is not None or not self.follows_gradients:
            return None
        hooks = Undo()
        self._undo.add(hooks.run)
        leaves = {id(x): x for x in (*self._weights.values(), *leaves_below(roots))}
        for key, x in leaves.items():
            if x.requires_grad and (key in self._names or isinstance(x, torch.nn.Parameter)):
                name = self._names.get(key, "a parameter")
                hooks.register(x.register_hook, functools.partial(self._note_gradient, name))

        def after() -> None:
            hooks.run()
            if self._first_gradient is not None:
                self._search(*self._first_gradient, Stage.BACKWARD)

        return after

    def before_update(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Look at the gradients as the optimizer would get them."""
        if self.follows_gradients:
            self.examine({f"the gradient of {k}": x.grad for k, x in weights.items()}, Stage.LATER)

    def _note_gradient(self, name: str, gradient: torch.Tensor) -> None:
        if self._first_gradient is None and (lead := self._lead(gradient)) is not None:
            self._first_gradient = lead, f"the gradient of {name}"

    def examine(self, named: Mapping[str, Any], stage: Stage, *, masks_too: bool = True) -> None:
        """Search from the first of some tensors that is not finite, unless it is too late."""
        for name, x in named.items():
            if self.located is None and (lead := self._lead(x)) is not None:
                self._search(lead, name, stage, masks_too=masks_too)

    @unobserved
    def _lead(self, x: Any) -> Lead | None:
        try:
            x = local_part(x)
            s = self._tape.measure(HOOKS, x)
            if s is None or s.ok:
                return None
            kind = "nan" if s.num_nan else "+inf" if s.num_posinf else "-inf"
            index = s.first_bad or ()
            if values.kind_of(HOOKS.element(x, index)) != kind:
                index = values.first_of(HOOKS.to_host(x), kind)
            return Lead(self._tape.source_of(HOOKS, x, s), index, kind)
        except Exception as error:
            self._tape.failed("a result", error)
            return None

    @unobserved
    def _search(
        self, lead: Lead, destination: str, stage: Stage, *, masks_too: bool = True
    ) -> None:
        tape = self._tape
        if tape.fault or self.located is not None:
            return
        searches = Searches(tape, frozenset(), frames.OpContext(tuple(frames.current())))

        def search(_: Undo) -> Located | None:
            found = searches.of_leads([lead], destination)
            if found is None and masks_too:
                found = searches.of_lead(lead, destination)
            if found is None:
                return None
            origin, finding = found
            kind = "nan" if finding.kind == "nan" else "inf"
            rows = None
            if isinstance(finding.end, BadInput) and origin.phase == "input":
                rows = self._input_rows.get(finding.end.name, {}).get(kind)
            elif origin.exact and (hop := blamed_hop(origin, finding)) is not None:
                by_kind = tape.bad_rows.get((hop.node, hop.made.slot), {})
                rows = by_kind.get("nan" if hop.kind == "nan" else "inf")
            if origin.op and origin.name and self._model is not None:
                origin = dataclasses.replace(origin, name=self._model.clean(origin.name) or None)
            origin = with_repro(origin, finding, self._options)
            is_known = getattr(finding.end, "name", None) not in (None, *self._arguments)
            is_outside = origin.phase == "input" or not origin.exact
            when = self._micro_batch, stage
            return Located(when, origin, rows, tape.rows.size, is_outside and not is_known)

        try:
            self.located = session.with_settings_restored(search)
        except Exception as error:  # it must not hide the numerical error
            tape.fault = describe_fault(error)
        tape.is_done = self.located is not None
