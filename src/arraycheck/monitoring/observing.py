"""`Monitor.observe`: checking the arrays that the user passes, of any library.

With no optimizer, each call is a step. JAX's arrays are read when their results arrive, some steps
later, so that dispatch can run ahead of the device. All others are read at once, so that a failure
is raised before the update that follows.
"""

import importlib
import math
import re
import weakref
from collections.abc import Mapping
from typing import Any

from ..adapters import registry
from ..adapters.measure import leaves_of, measure
from ..core import formatting
from ..core.locations import Site
from ..core.stats import Stats
from ..core.trees import join
from ..reporting import dumps, pending, steps
from ..reporting.options import resolve
from . import summaries
from .alerts import Failure
from .outputs import LOSS, OBSERVED
from .run import Figures, Run
from .summaries import Summaries, Summary

_GRADIENTS = re.compile(r"(.*_)?grad(ient)?s?")
_WATCHED = re.compile(r"(.*[._/])?(loss|grad(ient)?_?norm)(_.*)?")
_MAX_LAG = 32  # steps that may be unread; JAX itself lets dispatch get this far ahead
_LAG_WITH_PEERS = 4


def start(arrays: Mapping[str, Any], *, means: bool = False, exact: bool = False) -> Summaries:
    """Begin to read arrays of any library. If `exact`, each summary has its `Stats`."""
    parts, others = [], dict(arrays)
    libraries = {getattr(registry.adapter_for(x), "name", None) for x in arrays.values()}
    for library, module in (("jax", ".jax"), ("torch", ".torch.summaries")):
        if library in libraries and not exact:
            own, others = importlib.import_module(module, __package__).start(others, means=means)
            parts += own
    return Summaries([*parts, *summaries.measure(others)], list(arrays))


def leaves_by_path(tree: object, name: str) -> dict[str, Any]:
    """Return a tree's leaves. None, which stands for an array that is absent, has none."""
    found = () if tree is None else leaves_of(tree, name)[1]
    return {join(name, path): x for path, x in found}


class Observation:
    """The arrays of one call of `observe`, which are being read."""

    def __init__(self, named: Mapping[str, object], *, is_sampled: bool) -> None:
        trees = {name: leaves_by_path(tree, name) for name, tree in named.items()}
        self._paths = {name: list(leaves) for name, leaves in trees.items()}
        leaves = {path: x for tree in trees.values() for path, x in tree.items()}
        if not leaves:
            msg = "observe was given no array or number; call it as observe(loss=loss, grads=grads)"
            raise TypeError(msg)
        self._is_sampled = is_sampled
        self.is_jax = any(
            getattr(registry.adapter_for(x), "name", "") == "jax" for x in leaves.values()
        )
        # A loss may be one for each example or device, and is then watched by its mean.
        losses = {path: x for path, x in leaves.items() if _WATCHED.fullmatch(path)}
        rest = {path: x for path, x in leaves.items() if path not in losses}
        exact = is_sampled and resolve(None).output_dir is not None
        parts = [*start(losses, means=True, exact=exact).parts, *start(rest, exact=exact).parts]
        self.summaries = Summaries(parts, list(leaves))
        # For the statistics of a failure. A strong reference would keep a step's gradients alive.
        self._arrays = {
            path: weakref.ref(x) for path, x in leaves.items() if type(x).__weakrefoffset__
        }

    def has_bad_loss(self) -> bool:
        """Whether something that is named as a loss is not finite."""
        return any("loss" in path and _WATCHED.fullmatch(path) for path in self.summaries.bad())

    def add_to(self, figures: Figures) -> None:
        """Add the scalars, the gradients' norms, and at a sampled step the arrays."""
        found = self.summaries.read()
        for name, paths in self._paths.items():
            if paths and (match := _GRADIENTS.fullmatch(name)):
                norm = math.hypot(*(math.nan if found[p].bad else found[p].norm for p in paths))
                figures.series[f"{match[1] or ''}grad_norm"] = norm
                continue
            for path in paths:
                value = math.nan if found[path].bad else found[path].mean
                if _WATCHED.fullmatch(path):
                    figures.series[path] = value
                elif found[path].size == 1:
                    figures.scalars[path] = value
        for path, summary in found.items():
            if self._is_sampled or summary.bad:
                figures.add_arrays(LOSS if path == "loss" else OBSERVED, {path: summary})

    def failure(self, step: int) -> Failure | None:
        """Describe what is not finite, if anything is."""
        bad = self.summaries.bad()
        if not bad:
            return None
        # The arrays of a step fail in this order, whatever the order of the arguments.
        owners = {path: name for name, paths in self._paths.items() for path in paths}
        first = min(
            bad, key=lambda p: (not _WATCHED.fullmatch(p), not _GRADIENTS.fullmatch(owners[p]))
        )
        what = describe(first, bad[first])
        if len(bad) > 1:
            what += f", and {formatting.count(len(bad) - 1, 'other array')} failed too"
        stats = self._stats_of(first) if bad[first].stats is None else bad[first].stats
        return Failure(step, steps.rank(), what, first, stats)

    def _stats_of(self, path: str) -> Stats | None:
        x = self._arrays[path]() if path in self._arrays else None
        try:
            return None if x is None else measure(x, path, False)
        except ValueError:  # it has been donated
            return None


def describe(subject: str, summary: Summary) -> str:
    """Say what is wrong with an array."""
    return f"{subject} {'is' if summary.size == 1 else 'holds'} {summary.bad}"


def not_torch(given: object) -> TypeError:
    """Return the error for a model or an optimizer of another library."""
    return TypeError(
        f"monitor takes a model and an optimizer of PyTorch, not a {type(given).__name__}; for any "
        "other library, call monitor() and then observe(loss=loss, grads=grads) in each step"
    )


def save_batch(batch: object, step: int) -> list[str]:
    """Keep a batch's arrays in `dump_dir`, if there is one. Return notes for the message."""
    options = resolve(None)
    if options.dump_dir is None or batch is None:
        return []
    try:
        leaves = leaves_by_path(batch, "batch")
    except (TypeError, ValueError) as error:
        return [f"The batch is not saved: {error}."]
    where = Site(None, "forward", None, None)
    saved = dumps.save(
        leaves,
        name="batch",
        is_tree=True,
        site=where,
        step=step,
        rank=steps.rank(),
        options=options,
    )
    return [*([f"The batch is saved in {saved.file}."] if saved.file else []), *saved.problems]


class Observer:
    """Drives a run that has no optimizer."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.batch: object = None  # the last that `Monitor.steps` gave out
        self._observed = self._read = 0  # counts of steps

    def observe(self, named: Mapping[str, object]) -> None:
        """Record one step."""
        run = self._run
        run.raise_held()
        observation = Observation(named, is_sampled=run.is_sampled())
        step, number = run.step, self._observed
        run.step, self._observed = step + 1, number + 1
        batch = self.batch if resolve(None).dump_dir is not None else None

        def is_due() -> bool:
            lag = self._observed - 1 - number
            if importlib.import_module(".jax", __package__).has_peers():
                # All must raise in the same step, or one would wait for the others' next.
                return lag >= _LAG_WITH_PEERS
            return lag >= _MAX_LAG or observation.summaries.is_ready()

        def act(_: object) -> None:
            self._read += 1
            if not run.has_held:  # or this step ran on the results of the one that failed
                self._conclude(observation, step, batch)

        if observation.is_jax:
            pending.enqueue(pending.Queued(is_due, observation.summaries.is_finite, act))
        else:
            self.wait()
            act(None)
        run.raise_held()

    def wait(self) -> None:
        """Read every step that has been observed."""
        if self._read < self._observed:
            pending.process_queue(block=True)

    def _conclude(self, observation: Observation, step: int, batch: object) -> None:
        run, figures, error = self._run, Figures(), None
        observation.add_to(figures)
        if (failure := observation.failure(step)) is not None:
            run.count_skip()
            failure.notes += save_batch(batch, step)
            if run.skips_in_a_row == 1:
                failure.notes.append(
                    "For the line that made it, wrap the step in arraycheck.guard."
                )
            error = run.fail(failure)
        run.record(step, figures, failed=failure is not None)
        if error is not None:
            later = run.step - 1 - step
            note = f"{formatting.count(later, 'more step')} had been dispatched by then."
            run.hold(error, note if later else "")
