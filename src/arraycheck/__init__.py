"""Exact numerical checks for any array, at the speed of one memory read."""

from .adapters.base import Adapter
from .core.stats import Stats
from .measuring import all_finite, has_inf, has_nan, stats
from .reporting.check import check
from .reporting.errors import NonFiniteError

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "NonFiniteError",
    "Stats",
    "__version__",
    "all_finite",
    "check",
    "has_inf",
    "has_nan",
    "stats",
]
