"""Exact numerical checks for any array, at the speed of one memory read."""

import importlib as _importlib
import typing as _typing

from .adapters.base import Adapter
from .adapters.measure import all_finite, has_inf, has_nan, stats
from .core.stats import Stats
from .instrument import jax_options as _jax_options
from .reporting.check import check, flush, probe, step
from .reporting.errors import NonFiniteError
from .reporting.options import configure, options

# These are imported at their first use, to keep `import arraycheck` quick.
_LATER = {
    "Accuracy": ".precision.result",
    "accuracy": ".precision.api",
    "Comparison": ".comparing.api",
    "compare": ".comparing.api",
    "Fit": ".scanning.fits",
    "fits": ".scanning.fits",
    "dump": ".files.api",
    "load": ".files.api",
    "Record": ".logs.format",
    "read_log": ".logs.reader",
    "Alert": ".monitoring.alerts",
    "Monitor": ".monitoring.api",
    "monitor": ".monitoring.api",
    "Origin": ".tracing.origin",
    "guard": ".tracing.guard.api",
    "locate": ".tracing.locate.api",
    "watch": ".tracing.watch.api",
}
if _typing.TYPE_CHECKING:
    from .comparing.api import Comparison, compare
    from .files.api import dump, load
    from .logs.format import Record
    from .logs.reader import read_log
    from .monitoring.alerts import Alert
    from .monitoring.api import Monitor, monitor
    from .precision.api import accuracy
    from .precision.result import Accuracy
    from .scanning.fits import Fit, fits
    from .tracing.guard.api import guard
    from .tracing.locate.api import locate
    from .tracing.origin import Origin
    from .tracing.watch.api import watch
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


def load_ipython_extension(ipython: object) -> None:
    """Register the cell magic ``%%arraycheck``. IPython calls this for ``%load_ext arraycheck``."""
    _importlib.import_module(".integrations.ipython", __name__).register(ipython)


__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "Adapter",
    "Alert",
    "Comparison",
    "Fit",
    "Monitor",
    "NonFiniteError",
    "Origin",
    "Record",
    "Stats",
    "__version__",
    "accuracy",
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
    "monitor",
    "options",
    "probe",
    "read_log",
    "stats",
    "step",
    "watch",
]

_jax_options.install()
