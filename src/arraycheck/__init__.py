"""Exact numerical checks for any array, at the speed of one memory read."""

from .adapters import jax_options as _jax_options
from .adapters.base import Adapter
from .core.stats import Stats
from .files.api import dump, load
from .measuring import all_finite, has_inf, has_nan, stats
from .reporting.check import check, flush, probe, step
from .reporting.errors import NonFiniteError
from .reporting.lines import Record
from .reporting.logreader import read_log
from .reporting.options import configure, options

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "NonFiniteError",
    "Record",
    "Stats",
    "__version__",
    "all_finite",
    "check",
    "configure",
    "dump",
    "flush",
    "has_inf",
    "has_nan",
    "load",
    "options",
    "probe",
    "read_log",
    "stats",
    "step",
]

_jax_options.install()
