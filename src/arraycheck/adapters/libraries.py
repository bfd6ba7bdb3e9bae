"""The table of array libraries, and of the module that does each job for each.

Packages import only those above them, but a check in `reporting` needs PyTorch's probe, which is
below it in `instrument`. This table is the only way down. It holds names, and a module is imported
when its job first comes up, so a program pays only for the libraries and features that it uses.

To support a library, write its modules and add a row. A package outside arraycheck does the same
through an entry point: see `Adapter`.
"""

import functools
import importlib
import re
import sys
from types import ModuleType
from typing import Literal, NamedTuple

Job = Literal["reader", "probe", "hooks", "widener", "runner", "devices"]


class Library(NamedTuple):
    """One row. A job's cell names a module of this package, or is None if there is no such job."""

    module: str  # until the program has imported this, none of the library's arrays exist
    reader: str | None = None  # has ADAPTER, an `Adapter`
    probe: str | None = None  # is a `reporting.library_probes.Probe`
    hooks: str | None = None  # has HOOKS, a `tracing.hooks.Hooks`
    widener: str | None = None  # has WIDENER, an `instrument.widening.Widener`
    runner: str | None = None  # has RUNNER, a subclass of `testing.runners.base.Runner`
    devices: str | None = None  # has `devices`, which lists them for `doctor`
    variants: str = ""  # a pattern for what may follow the name in a backend of `testing`
    # The library's own name, and the oldest version that every job works with. The arrays of an
    # older one are still read. docs/libraries.md has the table.
    oldest: tuple[str, str] | None = None


LIBRARIES = {
    "numpy": Library(
        "numpy",
        hooks="instrument.numpy.hooks",
        widener="instrument.numpy.widening",
        runner="testing.runners.numpy",
        devices="cli.doctor.devices.numpy",
    ),  # its reader is always imported, and is asked after all others
    "torch": Library(
        "torch",
        reader="adapters.torch",
        probe="instrument.torch.probe",
        hooks="instrument.torch.hooks",
        widener="instrument.torch.widening",
        runner="testing.runners.torch",
        devices="cli.doctor.devices.torch",
        variants=r"(:cuda(:\d+)?)?",
        oldest=("PyTorch", "2.10"),
    ),
    # Before JAX, with which Keras may have registered its layers.
    "keras": Library("keras", reader="adapters.keras"),
    "jax": Library(
        "jax",
        reader="adapters.jax",
        probe="instrument.jax.probe",
        hooks="instrument.jax.hooks",
        widener="instrument.jax.widening",
        runner="testing.runners.jax",
        devices="cli.doctor.devices.jax",
        variants="(:jit)?",
        oldest=("JAX", "0.10.2"),
    ),
    "cupy": Library(
        "cupy",
        reader="adapters.cupy",
        hooks="instrument.cupy.hooks",
        widener="instrument.cupy.widening",
        runner="testing.runners.cupy",
        devices="cli.doctor.devices.cupy",
        oldest=("CuPy", "14"),
    ),
    "dask": Library("dask.array", reader="adapters.dask", devices="cli.doctor.devices.dask"),
    "scipy": Library("scipy.sparse", reader="adapters.scipy"),
    "pandas": Library("pandas", reader="adapters.pandas"),
    "xarray": Library("xarray", reader="adapters.xarray"),
    "transformers": Library("transformers.cache_utils", reader="adapters.transformers"),
    "strict": Library("array_api_strict", runner="testing.runners.strict", variants="(:device1)?"),
}
_ROOT = __name__.partition(".")[0]


def providing(job: Job) -> dict[str, Library]:
    """Return the rows that have a module for a job."""
    return {name: row for name, row in LIBRARIES.items() if getattr(row, job)}


def provides(library: str, job: Job) -> bool:
    """Whether the table has a module for a job of a library."""
    return getattr(LIBRARIES.get(library), job, None) is not None


@functools.cache
def load(library: str, job: Job) -> ModuleType:
    """Import and return the module that does a job for a library."""
    return importlib.import_module(f"{_ROOT}.{getattr(LIBRARIES[library], job)}")


def load_plugin_hooks() -> ModuleType:
    """Import and return the module that traces the libraries that come by the entry point."""
    return importlib.import_module(f"{_ROOT}.instrument.plugin")


def __getattr__(name: str) -> ModuleType:
    """Give ``torch_compiled``, the probe that `torch.compile` can trace.

    That compiler breaks its graph at a call of `load`, but looks up a module's attribute outside
    the graph.
    """
    if name != "torch_compiled":
        raise AttributeError(name)
    module = globals()[name] = importlib.import_module(f"{_ROOT}.instrument.torch.compiled")
    return module


def is_before(library: str, version: str) -> bool:
    """Whether a library that has been imported is older than `version`."""
    return _numbers(_version_of(library)) < _numbers(version)


def too_old(library: str) -> str | None:
    """If a library that has been imported is older than is supported, say so."""
    oldest = LIBRARIES[library].oldest
    if oldest is None or not is_before(library, oldest[1]):
        return None
    return f"{' '.join(oldest)} or newer is needed for that, and this is {_version_of(library)}"


def _version_of(library: str) -> str:
    return str(getattr(sys.modules[library], "__version__", "of no known version"))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
