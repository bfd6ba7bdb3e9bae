"""The state from which a guarded call started: bindings, donated arrays and random numbers.

Nobody knows before a call that it will fail, so this is taken before every one. It therefore keeps
references, and no copies: a call that writes to an input is noticed by the array's version, and is
not replayed. The exception is JAX's donated buffers, which even a healthy step deletes. The first
call shows which those are, and from then on only they are copied. The arrays of a
``state=`` are copied too, by `state_copy`.
"""

import dataclasses
import json
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..call_state import CallState, Leaf
from ..contents import Attributes, Holder, ObjectPath
from ..hooks import Hooks, RandomSource, all_hooks, hooks_of_array
from .state_copy import StateCopy, add_holders

_RANDOM = "random-state"  # no parameter can have this name


@dataclasses.dataclass
class Donations:
    """The paths of the inputs that a function donates. None until a call has shown them."""

    paths: frozenset[ObjectPath] | None = None


class Snapshot:
    """Taken before every guarded call, so it holds references and copies only what is donated."""

    def __init__(
        self, call_state: CallState, donations: Donations, state: StateCopy | None = None
    ) -> None:
        self.call_state, self._donations, self.state = call_state, donations, state
        self._copied = {} if state is None else state.arrays
        leaves = call_state.leaves
        if state is not None:
            # The state may hold more than a brief search finds: donated arrays, and generators.
            known = {id(leaf.value) for leaf in leaves}.union(self._copied)
            own = (*(leaf for _, leaf in state.found.arrays), *state.found.others)
            leaves = [*leaves, *(leaf for leaf in own if id(leaf.value) not in known)]
            add_holders(call_state, state.holders)
        self.arrays: list[tuple[Hooks, Leaf]] = []
        self.generators = {"python": PYTHON_RANDOM}
        for library in all_hooks():
            self.generators |= library.generators()
        owners: dict[type, Hooks | None] = {}
        for leaf in leaves:
            cls = type(leaf.value)
            if cls not in owners:
                owners[cls] = hooks_of_array(leaf.value)
            if (hooks := owners[cls]) is not None:
                self.arrays.append((hooks, leaf))
            elif generator := generator_of(leaf.value):
                self.generators[leaf.name] = generator
        self.states = {name: source.save() for name, source in self.generators.items()}
        self._versions = [self._version(hooks, leaf.value) for hooks, leaf in self.arrays]
        # Only unset gradients are recorded. A reference to an existing one would keep its memory
        # alive after the call has dropped it.
        self._unset = [
            (leaf, key)
            for hooks, leaf in self.arrays
            for key in hooks.attributes(leaf.value)
            if getattr(leaf.value, key) is None
        ]
        self._spares = self._take_spares()

    @property
    def holders(self) -> list[Holder]:
        """The bindings from which the call started."""
        unset = [Holder(Attributes(x.value, [key]), {key: None}, x.path) for x, key in self._unset]
        # The state's come last, so that those loaded from a dump take effect.
        return self.call_state.holders + unset + self.state_holders

    @property
    def state_holders(self) -> list[Holder]:
        """The bindings inside the state."""
        return [] if self.state is None else self.state.holders

    def note_donations(self) -> None:
        """Record, after the call, which inputs it donated."""
        spent = {leaf.path for hooks, leaf in self.arrays if hooks.is_donated(leaf.value)}
        self._donations.paths = frozenset(spent.union(self._donations.paths or ()))

    def changed(self) -> list[tuple[Hooks, Leaf]]:
        """Return the arrays that have been written to since, or donated with no copy kept."""
        changed = []
        for (hooks, leaf), version in zip(self.arrays, self._versions, strict=True):
            if hooks.is_donated(leaf.value):
                has_changed = id(leaf.value) not in self._spares
            else:
                has_changed = self._version(hooks, leaf.value) != version
            if has_changed:
                changed.append((hooks, leaf))
        return changed

    def original(self, x: Any) -> Any:
        """Return `x`, or if it may have been donated, a copy from before the call."""
        spare = self._spares.get(id(x))
        return x if spare is None else spare()

    def earlier_values(self, x: Any) -> Any:
        """Return `original`, or for an array of the state, its copy."""
        return self._copied[id(x)].values if id(x) in self._copied else self.original(x)

    def to_dump(self) -> dict[str, Any]:
        """Return the arguments' arrays and numbers by path, and the random state."""
        leaves = [leaf for _, leaf in self.arrays]
        for x in self.call_state.unopened:
            if not x.captured:
                leaves += CallState.inside(x)
        found = {}
        for leaf in leaves:
            hooks = None if leaf.captured else hooks_of_array(leaf.value)
            if hooks is not None:
                found[leaf.name] = hooks.to_storable(self.earlier_values(leaf.value))
        state = np.frombuffer(as_json(self.states).encode(), np.uint8)
        return found | self.call_state.numbers() | {_RANDOM: state}

    def load_dump(self, stored: dict[str, Any], file: object) -> None:
        """Start from what `to_dump` stored, in place of the arguments' values and random state.

        Arrays are matched by path. Numbers are only compared with those that were given.
        """
        stored = dict(stored)
        states = json.loads(stored.pop(_RANDOM).tobytes()) if _RANDOM in stored else {}
        self.states |= {name: state for name, state in states.items() if name in self.states}
        for hooks, leaf in self.arrays:
            if not leaf.captured:
                if leaf.name not in stored:
                    msg = (
                        f"{file} has no array '{leaf.name}'; it holds {', '.join(stored) or 'none'}"
                    )
                    raise ValueError(msg)
                array = hooks.from_storable(stored.pop(leaf.name), leaf.value)
                copied = self._copied.get(id(leaf.value))
                if copied is not None and copied.values.shape == array.shape:
                    copied.values = hooks.alias(array)  # it stays the state's own array
                else:
                    self._spares[id(leaf.value)] = lambda array=array: array  # type: ignore[misc]
        for name, value in self.call_state.numbers().items():
            if name not in stored:
                continue
            then = stored.pop(name).item()
            if then != value and then == then:  # a saved NaN matches anything
                msg = f"the call in {file} had {name}={then!r}, not {value!r}"
                raise ValueError(msg)
        if stored:
            msg = f"the arguments have no place for {', '.join(stored)} of {file}"
            raise ValueError(msg)

    def _version(self, hooks: Hooks, x: Any) -> object:
        """Return what shows a write to `x`, unless it has a copy and so may be written to."""
        return None if id(x) in self._copied else hooks.version(x)

    def _take_spares(self) -> dict[int, Callable[[], Any]]:
        """Back up the arrays that may be donated. Return what gives each backup, by its id."""
        known, spares = self._donations.paths, {}
        at_risk = [x for x in self.arrays if known is None or (known and x[1].path in known)]
        for hooks in {hooks for hooks, _ in at_risk}:
            arrays = [leaf.value for owner, leaf in at_risk if owner is hooks]
            for x, spare in zip(arrays, hooks.back_up(arrays, scarce=known is None), strict=True):
                if spare is not None:
                    spares[id(x)] = spare
        return spares


def as_json(state: object) -> str:
    """Write the state of random generators."""
    return json.dumps(state, default=lambda x: x.tolist())


def generator_of(x: object) -> RandomSource | None:
    """Return `x` as a source of random numbers, if it is one."""
    if type(x) is random.Random:
        return RandomSource(x.getstate, lambda s: x.setstate((s[0], tuple(s[1]), s[2])), x)
    if type(x) is float:
        return None
    return next(filter(None, (hooks.generator(x) for hooks in all_hooks())), None)


PYTHON_RANDOM = RandomSource(
    random.getstate,
    lambda s: random.setstate((s[0], tuple(s[1]), s[2])),
    random.random.__self__,  # type: ignore[attr-defined]
    is_global=True,
    drawn_by=("random", re.compile("random")),
)
