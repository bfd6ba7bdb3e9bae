"""The state from which a guarded call started: bindings, donated arrays and random numbers."""

import contextlib
import dataclasses
import json
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .hooks import Generator, Hooks, all_hooks, hooks_for
from .reach import Leaf, Reach

_RANDOM = "random-state"  # no parameter can have this name


@dataclasses.dataclass
class Donations:
    """Which of a function's inputs it uses up. Until a call has shown it, any may be."""

    positions: frozenset[int] | None = None  # among the arrays in reach


class Snapshot:
    """Taken before every guarded call, so it holds references and copies only what is donated."""

    def __init__(self, reach: Reach, donations: Donations) -> None:
        self.reach, self._donations = reach, donations
        self.arrays: list[tuple[Hooks, Leaf]] = []
        self._generators = {"python": _python_generator(random)}
        for library in all_hooks():
            self._generators |= library.generators()
        owners: dict[type, Hooks | None] = {}
        for leaf in reach.leaves:
            if (cls := type(leaf.value)) not in owners:
                hooks = hooks_for(leaf.value)
                owners[cls] = hooks if hooks is not None and hooks.is_array(leaf.value) else None
            if (hooks := owners[cls]) is not None:
                self.arrays.append((hooks, leaf))
            elif generator := _generator(leaf.value):
                self._generators[leaf.name] = generator
        self._states = {name: source.save() for name, source in self._generators.items()}
        self._versions = [hooks.version(leaf.value) for hooks, leaf in self.arrays]
        self._spares = self._take_spares()

    def learn(self) -> None:
        """Note, after the call, which inputs it used up."""
        known = self._donations.positions
        spent = {i for i, (hooks, leaf) in enumerate(self.arrays) if hooks.is_spent(leaf.value)}
        self._donations.positions = frozenset(spent.union(known or ()))

    def changed(self) -> list[tuple[Hooks, Leaf]]:
        """Return the arrays that have been written to since, or used up with no copy kept."""
        return [
            (hooks, leaf)
            for (hooks, leaf), version in zip(self.arrays, self._versions, strict=True)
            if (
                id(leaf.value) not in self._spares
                if hooks.is_spent(leaf.value)
                else hooks.version(leaf.value) != version
            )
        ]

    @contextlib.contextmanager
    def rewound(self) -> Iterator[Reach]:
        """Go back to the start of the call, and afterwards forward again."""
        now = {name: source.save() for name, source in self._generators.items()}
        reach = self.reach
        with reach.rewound():
            try:
                self._restore(self._states)
                reach.replace(self._original, {})
                yield Reach(reach.fn, tuple(reach.args), reach.kwargs)
            finally:
                self._restore(now)

    def evidence(self) -> dict[str, Any]:
        """Return the arguments' arrays and numbers by path, and the random state."""
        found = {
            leaf.name: hooks.storable(self._original(leaf.value))
            for hooks, leaf in self.arrays
            if not leaf.captured
        }
        text = json.dumps(self._states, default=lambda x: x.tolist())
        return found | self.reach.numbers() | {_RANDOM: np.frombuffer(text.encode(), np.uint8)}

    def adopt(self, stored: dict[str, Any], file: object) -> None:
        """Take the start of the call from `evidence`, given that the arguments have its layout."""
        stored = dict(stored)
        states = json.loads(stored.pop(_RANDOM).tobytes()) if _RANDOM in stored else {}
        self._states |= {name: state for name, state in states.items() if name in self._states}
        for hooks, leaf in self.arrays:
            if not leaf.captured:
                if leaf.name not in stored:
                    msg = (
                        f"{file} has no array '{leaf.name}'; it holds {', '.join(stored) or 'none'}"
                    )
                    raise ValueError(msg)
                array = hooks.revived(stored.pop(leaf.name), leaf.value)
                self._spares[id(leaf.value)] = lambda array=array: array  # type: ignore[misc]
        for name, value in self.reach.numbers().items():
            if name in stored and (then := stored.pop(name).item()) != value and then == then:
                msg = f"the call in {file} had {name}={then!r}, not {value!r}"
                raise ValueError(msg)
        if stored:
            msg = f"the arguments have no place for {', '.join(stored)} of {file}"
            raise ValueError(msg)

    def _original(self, x: Any) -> Any:
        spare = self._spares.get(id(x))
        return x if spare is None else spare()

    def _restore(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self._generators[name].restore(state)

    def _take_spares(self) -> dict[int, Callable[[], Any]]:
        known, spares = self._donations.positions, {}
        at_risk = [pair for i, pair in enumerate(self.arrays) if known is None or i in known]
        for hooks in {hooks for hooks, _ in at_risk}:
            arrays = [leaf.value for owner, leaf in at_risk if owner is hooks]
            for x, spare in zip(arrays, hooks.spare(arrays, scarce=known is None), strict=True):
                if spare is not None:
                    spares[id(x)] = spare
        return spares


def _generator(x: Any) -> Generator | None:
    if type(x) is random.Random:
        return _python_generator(x)
    if type(x) is float:
        return None
    return next(filter(None, (hooks.generator(x) for hooks in all_hooks())), None)


def _python_generator(source: Any) -> Generator:
    return Generator(
        source.getstate, lambda state: source.setstate((state[0], tuple(state[1]), state[2]))
    )
