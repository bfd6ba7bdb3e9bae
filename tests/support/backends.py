"""What each backend of the test suite needs, and whether this machine has it."""

import functools
import importlib
import shutil
import sys
import warnings

MODULES = {
    "numpy": [],
    "strict": ["array_api_strict"],
    "jax": ["jax"],
    "torch": ["torch"],
    "dask": ["dask.array", "distributed"],
    "cupy": ["cupy"],
    "ecosystem": ["scipy.sparse", "pandas", "pyarrow", "xarray", "h5py", "safetensors"],
    "flax": ["flax", "optax", "equinox"],
    "harm:thorough": [],
    "torch:operators": ["expecttest", "torch"],
    "outdated": [],
    "transformers": ["transformers"],
    "cross": ["array_api_strict", "jax", "torch", "scipy.special", "array_api_extra"],
    "downstream": """sklearn numba pandas xarray diffrax numpyro optimistix peft diffusers
        torchmetrics IPython""".split(),
    "trainers": ["transformers", "accelerate", "lightning", "tensorboard"],
    "jax:thorough": ["jax"],
    "zarr": ["zarr", "tensorstore"],
    "exported": ["onnx", "gguf"],
    "checkpoints": ["torch"],
    "browser": ["playwright.sync_api"],
    "pretrained": ["transformers", "torch"],
    "paddle": ["paddle"],
    "tensorflow": ["tensorflow"],
    "gpu:cupy": ["cupy"],
    "gpu:torch": ["torch"],
    "gpu:jax": ["jax"],
    "bindings": ["torch", "jax", "transformers"],
}
PROGRAMS = {
    "native": ["g++"],
    "neon": ["aarch64-linux-gnu-g++", "qemu-aarch64"],
    "cuda": ["g++", "setarch"],
    "cuda:huge": ["g++", "setarch"],
    "bindings": ["g++", "setarch"],
}
# These put a stand-in for CUDA underneath the whole process, so each runs on its own. In the first
# two CuPy launches the kernel. In "bindings" there is no CuPy, and CPU arrays pose as GPU ones.
EMULATED = {"cuda", "cuda:huge", "bindings"}
ALL = list({**MODULES, **PROGRAMS})
OPT_IN = {
    "harm:thorough",
    "torch:operators",
    "outdated",
    "browser",
    "jax:thorough",
    "pretrained",
    "neon",
    "paddle",
    "tensorflow",
    *EMULATED,
}
LIBRARY_OF = {"gpu:cupy": "cupy", "gpu:torch": "torch", "gpu:jax": "jax", "cuda:huge": "cuda"}

_HAS_GPU = {
    "gpu:cupy": lambda cupy: cupy.cuda.runtime.getDeviceCount() > 0,
    "gpu:torch": lambda torch: torch.cuda.is_available(),
    "gpu:jax": lambda jax: jax.default_backend() == "gpu",
}


hidden = []


def hide_cupy():
    """Make this process one in which CuPy is not installed."""

    class Finder:
        def find_spec(self, name, path, target=None):
            if name == "cupy":
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    hidden.append(Finder())
    sys.meta_path.insert(0, hidden[-1])


@functools.cache
def missing(name):
    """Say what this machine lacks for a backend, or return None."""
    for program in PROGRAMS.get(name, ()):
        if not shutil.which(program):
            return f"{program} is not on the PATH"
    for module in reversed(MODULES.get(name, ())):  # the backend's own library comes last
        try:
            with warnings.catch_warnings(action="ignore"):
                library = importlib.import_module(module)
        except ImportError as error:
            return f"{module} cannot be imported ({error})"
    if name in _HAS_GPU:
        try:
            return None if _HAS_GPU[name](library) else "it needs a GPU"
        except RuntimeError:
            return "it needs a GPU"
    return None
