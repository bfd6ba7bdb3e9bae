"""Exact numerical checks for any array, at the speed of one memory read."""

import importlib as _importlib
import typing as _typing

from .adapters import jax_options as _jax_options
from .adapters.base import Adapter
from .core.stats import Stats
from .measuring import all_finite, has_inf, has_nan, stats
from .reporting.check import check, flush, probe, step
from .reporting.errors import NonFiniteError
from .reporting.options import configure, options

# These are imported at their first use, to keep `import arraycheck` quick.
_LATER = {
    "Comparison": ".analysis.comparison",
    "compare": ".analysis.comparison",
    "Fit": ".analysis.fitting",
    "fits": ".analysis.fitting",
    "dump": ".files.api",
    "load": ".files.api",
    "Record": ".reporting.lines",
    "read_log": ".reporting.logreader",
    "Origin": ".tracing.origin",
    "guard": ".tracing.guard",
    "locate": ".tracing.locate",
    "watch": ".tracing.watch",
}
if _typing.TYPE_CHECKING:
    from .analysis.comparison import Comparison, compare
    from .analysis.fitting import Fit, fits
    from .files.api import dump, load
    from .reporting.lines import Record
    from .reporting.logreader import read_log
    from .tracing.guard import guard
    from .tracing.locate import locate
    from .tracing.origin import Origin
    from .tracing.watch import watch
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return _importlib.import_module(".testing", __name__)
        if name not in _LATER:
            msg = f"module {__name__!r} has no attribute {name!r}"
            raise AttributeError(msg)
        return getattr(_importlib.import_module(_LATER[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "Comparison",
    "Fit",
    "NonFiniteError",
    "Origin",
    "Record",
    "Stats",
    "__version__",
    "all_finite",
    "check",
    "compare",
    "configure",
    "dump",
    "fits",
    "flush",
    "guard",
    "has_inf",
    "has_nan",
    "load",
    "locate",
    "options",
    "probe",
    "read_log",
    "stats",
    "step",
    "watch",
]

_jax_options.install()
