"""`with_repro`, which gives a finished origin its reproducer."""

import dataclasses
import functools
import importlib
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ...adapters import libraries
from ...core.blocks import HostArray
from ...reporting.options import Options
from .. import values
from ..hooks import Hooks, OpKind
from ..locate.search import Finding, Hop
from ..origin import Origin
from . import script, shrink, store
from .statement import Dialect, Statement, statement_of

_LIBRARIES = ("numpy", "torch", "jax")
_MAX_PRINTED = 16  # elements. Of a larger result, only one that fails is printed


def with_repro(origin: Origin, finding: Finding, settings: Options) -> Origin:
    """Write a reproducer if there is a `dump_dir`, and return the origin with its path.

    Call it once nothing more can make the origin inexact, and while the tape's operands are intact.
    It never raises, since that would hide the numerical error.
    """
    directory, hop = settings.dump_dir, blamed_hop(origin, finding)
    if directory is None or hop is None or not origin.exact or origin.repro is not None:
        return origin
    call = hop.node.call
    # A second run of these gives other values, or runs the user's code.
    if call.random or call.opaque or call.kind is OpKind.RESERVES or not hop.node.can_rerun:
        return origin
    try:
        dialect = _dialect(call.hooks)
        if dialect is None or store.is_full(directory, settings):
            return origin
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            path = dialect.unseen(
                functools.partial(_write, dialect, hop, origin, directory, settings)
            )
    except Exception:  # it cannot be written out, its operands were freed, or the disk is full
        return origin
    return dataclasses.replace(origin, repro=path)


def blamed_hop(origin: Origin, finding: Finding) -> Hop | None:
    """Return the hop of the origin's operation, at which the origin's trail starts."""
    for hop in [*finding.hops[: len(origin.trail)][-1:], *finding.hops[-1:]]:
        if (hop.node.call.op, hop.element) == (origin.op, origin.index):
            return hop
    return None


def _dialect(hooks: Hooks) -> Dialect | None:
    for name in _LIBRARIES:
        if name in sys.modules and isinstance(hooks, type(libraries.load(name, "hooks").HOOKS)):
            dialect: Dialect = importlib.import_module(f".for_{name}", __package__).DIALECT()
            return dialect
    return None


def _write(
    dialect: Dialect, hop: Hop, origin: Origin, directory: Path, settings: Options
) -> Path | None:
    call, slot = hop.node.call, hop.made.slot
    operands = [operand.kept.array for operand in hop.node.operands if operand.kept]
    statement = statement_of(dialect, call, operands, slot)
    result = _execute(dialect, statement)
    if result is None:
        written = f"x{call.updates[0] if call.updates and not call.lanes else 0}"
        statement = dataclasses.replace(statement, output=written)
    elif isinstance(result, (tuple, list)):
        statement = dataclasses.replace(statement, output=f"result[{0 if call.lanes else slot}]")

    def run(trial: Statement) -> HostArray | None:
        try:
            return np.asarray(values.to_host(call.hooks, _execute(dialect, trial)))
        except Exception:  # the library refuses these shapes
            return None

    output = run(statement)
    if output is None or values.kind_of(output[hop.element]) != hop.kind:
        return None
    statement = shrink.without_other_failures(statement, run, hop.element, hop.kind)
    if call.elementwise:
        statement = shrink.to_element(statement, run, hop.element, hop.kind)
    elif dialect.refuses_bad_shapes(call.op, statement):
        statement = shrink.by_trial(statement, run, hop.element, hop.kind)

    # Run it as it will be saved, with the small arrays as text.
    saved = script.saved_arrays(statement)
    output = np.asarray(values.to_host(call.hooks, _execute(dialect, statement, saved)))
    if not values.mask_of(output, hop.kind).any():
        return None
    index = values.first_of(output, hop.kind) if output.size > _MAX_PRINTED else None
    return store.save(
        directory, call.op, script.text(dialect, statement, origin, index), saved, settings
    )


def _execute(
    dialect: Dialect, statement: Statement, saved: dict[str, HostArray] | None = None
) -> Any:
    """Run the lines of a script, and return its result. By default, all its arrays are `saved`."""
    if saved is None:
        saved = {name: x.values for name, x in statement.arrays.items()}
    lines = script.computation(dialect, statement, saved)
    # The operation may write to its operands, so it gets copies.
    names: dict[str, Any] = {"saved": {name: x.copy() for name, x in saved.items()}}
    exec(f"{script.imports(dialect)}\n{lines}", names)
    return names["result"]
