"""The rule that tells a loss scaler's own overflows from a NaN that no scale cures.

A scaler raises its scale until a gradient overflows, skips that step and halves the scale. A real
NaN in the backward pass looks the same, except that halving never helps. So overflows are counted
until the scale next rises, whether or not they come in a row. Nineteen of them take the usual first
scale, 65,536, to a quarter, at which the gradients are smaller than they would be with no scaler.

A first scale that is larger than usual may need any number of halvings to come down, so those above
the usual one count only once a scale as large has been seen to work.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

MAX_OVERFLOWS = 19


@dataclasses.dataclass
class Overflows:
    """Counts the overflows of one scaler."""

    count: int = 0
    last_scale: float = 0.0
    plausible: float = 65536.0  # the largest scale whose overflow counts

    def add(self, scale: float, *, overflowed: bool) -> bool:
        """Add one update. Return whether it overflowed for a reason other than the scale."""
        if scale > self.last_scale or (self.count >= MAX_OVERFLOWS and not overflowed):
            self.count = 0
        if not overflowed:
            self.plausible = max(self.plausible, scale)
        elif scale <= self.plausible:
            self.count += 1
        self.last_scale = scale
        return overflowed and self.count >= MAX_OVERFLOWS

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes."""
        return dataclasses.asdict(self)

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Overflows":
        """Return the rule as it was."""
        return cls(int(state["count"]), float(state["last_scale"]), float(state["plausible"]))
