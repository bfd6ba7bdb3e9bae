"""`nox` runs all that CI does. `nox --list` shows the rest, which is slow or needs hardware."""

import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import nox

nox.needs_version = ">=2026.10"
nox.options.allow_parallel = True

ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
WHEELS = ROOT / ".nox" / "wheels"
REQUIRE_KERNEL = "-Ccmake.define.ARRAYCHECK_REQUIRE_KERNEL=ON"
PYTEST = ["pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
FIND_CUDA_SOURCE = "from arraycheck.kernels.cuda import source; assert source.text()"

CONSTRAINTS = ROOT / "constraints.txt"
# Groups of opt-in sessions that conflict with the pins or would hold them back. A session that
# installs one of them does without constraints.txt.
UNPINNED_GROUPS = set("oldest torch-outdated flax-any gpu paddle tensorflow".split())
# Only their groups pin these: sessions differ in JAX, and PyTorch's CUDA build picks the rest.
UNCONSTRAINED = re.compile(r"(jax|jaxlib|triton|cuda-toolkit|nvidia-[\w-]+)==")


def _python313():
    """Find Python 3.13, which pyenv may have without putting it on the PATH."""
    versions = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    return str(max(versions.glob("3.13*/bin/python3.13"), default="3.13"))


def _with_project(function=None, /, **settings):
    """Declare a session that installs the wheel."""
    return nox.session(function, requires=["wheel"], **settings)


def _requirements(*groups):
    return nox.project.dependency_groups(PYPROJECT, *groups)


def _pinned_requirements():
    """Return what constraints.txt is made from."""
    groups = sorted(PYPROJECT["dependency-groups"].keys() - UNPINNED_GROUPS)
    shared = [line for line in _requirements(*groups) if not UNCONSTRAINED.match(line)]
    return [*PYPROJECT["project"]["dependencies"], *shared, *_requirements("jax")]


def _name(requirement):
    return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def _constrain(session):
    """Hold each later install of a session to the pins, and each build that it starts."""
    for tool in ("PIP", "PIP_BUILD", "UV", "UV_BUILD"):
        session.env[f"{tool}_CONSTRAINT"] = CONSTRAINTS.resolve().as_uri()  # a space would split it


def _install(session, *groups):
    if UNPINNED_GROUPS.isdisjoint(groups):
        _constrain(session)
    # Compiling all of PyTorch takes longer than its tests. What they import is compiled then.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *_requirements(*groups))


def _install_project(session):
    (built,) = WHEELS.glob("*.whl")
    session.install("--force-reinstall", "--no-deps", built)
    session.install(built)


def _test(session, backends, *groups):
    _install(session, "test", *groups)
    _install_project(session)
    session.run(*PYTEST, f"--backends={backends}", *session.posargs)


@nox.session(default=False, venv_backend="virtualenv")
def wheel(session):
    """Build the checkout, once for all the sessions of a run."""
    _constrain(session)
    shutil.rmtree(WHEELS, ignore_errors=True)
    session.run(
        "python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", WHEELS, REQUIRE_KERNEL, "."
    )


@nox.session
def lint(session):
    """Run ruff on all code, and check that imports go one way."""
    pinned = {_name(line) for line in CONSTRAINTS.read_text().splitlines() if "==" in line}
    if loose := set(map(_name, _pinned_requirements())) - pinned - {"jax", "jaxlib"}:
        session.error(f"constraints.txt lacks {', '.join(sorted(loose))}: run `nox -s pin`")
    _install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})


@nox.session
def types(session):
    """Run strict mypy on the source."""
    _install(session, "types")
    session.install(*PYPROJECT["project"]["dependencies"])
    session.run("mypy")


@nox.session
def docs(session):
    """Build the site into build/site. A broken link or any other warning is an error."""
    _install(session, "docs")
    session.run("mkdocs", "build", "--strict", *session.posargs)


@_with_project
def numpy(session):
    """Test with no optional dependency."""
    _test(session, "numpy")


@_with_project
def strict(session):
    """Test the core on array-api-strict."""
    _test(session, "strict", "strict")


@_with_project
def jax(session):
    """Test the oldest JAX that is supported, on four CPU devices."""
    _test(session, "jax", "jax-oldest")


@_with_project(name="jax-newest", python=_python313())
def jax_newest(session):
    """Test the newest JAX. Of exactness, only the cases that a compiler's rewrites could break."""
    _install(session, "test", "jax")
    _install_project(session)
    rewritten = "smallest or order_does_not or neither_overflow or extreme_integers"
    quick = f"not test_exactness or (jit-x32 and ({rewritten})) or complex_parts"
    selection = session.posargs or ["-k", quick]
    session.run(*PYTEST, "--backends=jax", *selection)
    # Each version of Python reports statements in its own way.
    followed = ["tests/tracing/test_statements.py", "tests/harm/test_following.py"]
    session.run(*PYTEST, "--backends=numpy", *followed, "tests/tracing/test_exceptions.py")


@_with_project(python=_python313())
def flax(session):
    """Test models of Flax, Equinox, Optax and Keras, on a JAX that they work with."""
    _test(session, "flax", "flax")


@_with_project
def torch(session):
    """Test PyTorch: as on the CPU, and again as on an accelerator that has no kernel."""
    _test(session, "torch", "torch")
    session.run(*PYTEST, "--backends=torch", "--as-accelerator", *session.posargs)


@_with_project
def cross(session):
    """Test one library against another, and bugs planted in models of transformers."""
    _test(session, "cross,transformers", "cross", "transformers")


@_with_project
def dask(session):
    """Test Dask on a local cluster, and SciPy, pandas, xarray, h5py, Zarr, ONNX and GGUF."""
    _test(session, "dask,ecosystem,zarr,exported", "dask", "ecosystem", "zarr", "exported")


@_with_project
def downstream(session):
    """Test tracing through scikit-learn, Numba, diffrax and more, and `monitor` in trainers."""
    _test(session, "downstream,checkpoints,trainers", "downstream", "trainers")


@_with_project
def outdated(session):
    """Test that a JAX which is too old is read, refuses the rest, and breaks nothing else."""
    _test(session, "outdated", "jax-outdated")


@_with_project
def cupy(session):
    """Test CuPy. Without a GPU, the tests that need one are listed as skipped."""
    _test(session, "cupy", "cupy")


@_with_project
def cuda(session):
    """Test the CUDA kernel with no GPU: compiled by NVRTC, and its source run on the CPU."""
    _test(session, "cuda", "cuda")


@_with_project
def bindings(session):
    """Test PyTorch and JAX on the emulated GPU with no CuPy, through cuda-bindings."""
    _test(session, "bindings", "nvrtc", "transformers", "jax-oldest")


@_with_project
def sanitize(session):
    """Test the CPU kernel under ASan and UBSan, and at AVX-512's width under ThreadSanitizer."""
    _install(session, "test")
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1"
    session.install("--force-reinstall", REQUIRE_KERNEL, ".", env={"CXXFLAGS": flags})
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python never frees all its memory, and the sanitizers' reports must not be captured and lost.
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    files = ["tests/test_exactness.py", "tests/test_cpu_kernel.py", "tests/test_batches.py"]
    kernel_only = ["-k", "not core and not array-api", "--capture=sys"]
    session.run(*PYTEST, "--backends=numpy", *kernel_only, *files, env=env)
    _install_project(session)
    session.run(*PYTEST, "--backends=native")


@nox.session(venv_backend="virtualenv")
def package(session):
    """Install a wheel built from the sdist, and a git URL, outside the checkout, and run each."""
    _install(session, "package")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        session.run("python", "-m", "build", "--outdir", folder, ".", silent=True)
        (built,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        with zipfile.ZipFile(built) as archive:
            if strays := [name for name in archive.namelist() if name.endswith(("pp", ".h"))]:
                session.error(f"the wheel holds sources that it does not need: {strays}")
        shutil.copy(ROOT / "examples" / "quickstart.py", folder)
        no_compiler = {"CC": "/absent", "CXX": "/absent"}
        for number, (source, env, kernel) in enumerate(
            [
                (built, {}, "cpu"),
                (f"git+{ROOT.resolve().as_uri()}", {}, "cpu"),
                (sdist, no_compiler, "array-api"),
            ]
        ):
            python = folder / f"env{number}" / ("Scripts" if os.name == "nt" else "bin") / "python"
            session.run("python", "-m", "venv", "--without-pip", python.parents[1])
            with session.chdir(folder):
                pip = ["python", "-m", "pip", "--python", python]
                session.run(*pip, "install", "-q", source, env=env)
                output = session.run(python, "quickstart.py", external=True, silent=True)
                session.run(python, "-c", FIND_CUDA_SOURCE, external=True)
            if f"on the {kernel} kernel" not in output or "There are NAN or INF" not in output:
                session.error(f"{source} should have run on the {kernel} kernel:\n{output}")
        _build_with_no_generator(session, built, folder / "pure")


def _build_with_no_generator(session, whole, folder):
    """Have CMake stop as it does on Windows with no Visual Studio. Only the kernel may be lost."""
    _install(session, "build")
    build = ["python", "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, "."]
    env = {"CMAKE_GENERATOR": "NMake Makefiles"}
    refusal = session.run(*build, REQUIRE_KERNEL, env=env, silent=True, success_codes=[1])
    if "CMake configuration failed" not in refusal:
        session.error(f"the build should have failed in CMake:\n{refusal}")
    session.run(*build, env=env, silent=True)
    (pure,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(whole) as one, zipfile.ZipFile(pure) as other:
        differing = set(one.namelist()) ^ set(other.namelist())
    if differing != {"arraycheck/kernels/_cpu.abi3.so"}:
        session.error(f"with and without CMake, the wheels differ in {sorted(differing)}")


@nox.session(default=False, venv_backend="none")
def quick(session):
    """Run NumPy's tests, less the slowest, on your own editable install. It takes a minute."""
    slow = ["test_random_arrays", "test_each_pattern_is_decoded", "test_plugin.py"]
    session.run(*PYTEST, "--backends=numpy", "-k", f"not ({' or '.join(slow)})", *session.posargs)


@nox.session(default=False, python="3.14t")
def free_threaded(session):
    """Test that the GIL stays off, and checks from many threads. Needs python3.14t."""
    _install(session, "test")
    session.install(REQUIRE_KERNEL, ".")
    session.run("python", "-c", "import sys; assert not sys._is_gil_enabled()")
    files = ["test_free_threading.py", "test_cpu_kernel.py", "test_batches.py", "reporting"]
    selection = session.posargs or [f"tests/{name}" for name in files]
    session.run(*PYTEST, "--backends=numpy", *selection)


@nox.session(default=False)
def wine(session):
    """Build with no compiler, and test the locks, on Windows's Python. Needs wine, micromamba."""
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder)
    create = ["micromamba", "create", "-qy", "--platform=win-64", "-c", "conda-forge"]
    session.run(*create, "-p", folder / "python", "python=3.11", external=True)
    site = folder / "python" / "Lib" / "site-packages"
    session.install(*_requirements("uv"))
    install = ["uv", "pip", "install", "-q", "--python-platform=windows", "--python-version=3.11"]
    # Wine 8 lacks some functions of Windows, and these versions do without them.
    needed = ["numpy==2.1.3", "ml_dtypes==0.5.0", *PYPROJECT["project"]["dependencies"]]
    session.run(*install, "--target", site, *needed, *_requirements("test", "package", "build"))

    session.env.update(WINEPREFIX=str(folder / "prefix"), WINEDEBUG="-all")
    session.env["WINEDLLOVERRIDES"] = "mscoree,mshtml="  # or Wine offers to download them
    python = ["wine", folder / "python" / "python.exe"]
    session.run(*python, "-m", "build", "-wn", "--outdir", folder, external=True, silent=True)
    session.run(*install, "--target", site, "--no-deps", *folder.glob("*.whl"))
    selection = session.posargs or ["tests/reporting", "-k", "locks or processes or overwrite"]
    session.run(*python, "-m", "pytest", "-q", "--backends=numpy", *selection, external=True)


@_with_project(default=False, python=_python313())
@nox.parametrize(
    ("backends", "groups"),
    [
        nox.param("numpy,strict", ["strict"], id="numpy"),
        nox.param("jax", ["jax"], id="jax"),
        nox.param("flax", ["flax"], id="flax"),
        nox.param("torch,checkpoints", ["torch"], id="torch"),
        nox.param("cross,transformers", ["cross", "transformers"], id="cross"),
        nox.param("dask,ecosystem,zarr", ["dask", "ecosystem", "zarr"], id="dask"),
        nox.param("exported", ["exported"], id="exported"),
        nox.param("cupy", ["cupy"], id="cupy"),
    ],
)
def newest(session, backends, groups):
    """Test the newest release of each library, with no pins."""
    unpinned = {re.sub(r"==.*", "", line) for line in _requirements("test", *groups)}
    session.install("--no-compile", *sorted(unpinned))
    _install_project(session)
    session.run(*PYTEST, f"--backends={backends}", *session.posargs)


@nox.session(default=False)
def pin(session):
    """Write constraints.txt again. Pins that still fit stay, unless `-- --upgrade` is given."""
    session.install(*_requirements("uv"))
    folder = Path(session.create_tmp())
    wanted, resolved = folder / "wanted.txt", folder / "resolved.txt"
    wanted.write_text("\n".join(_pinned_requirements()))
    shutil.copy(CONSTRAINTS, resolved)
    session.run(
        *("uv", "pip", "compile", "-q", "--universal", "--python-version=3.11.5"),
        *("--no-header", "--no-annotate", "-o", resolved, wanted, *session.posargs),
    )
    pins = [line for line in resolved.read_text().splitlines() if not UNCONSTRAINED.match(line)]
    CONSTRAINTS.write_text("\n".join(["# Written by `nox -s pin`.", *pins, ""]))


@nox.session(default=False)
def workflows(session):
    """Lint the workflows, and list the wheels of a release. Needs actionlint on the PATH."""
    session.run("actionlint", external=True)
    _install(session, "release")
    for platform in ("linux", "macos", "windows"):
        session.run("cibuildwheel", "--print-build-identifiers", f"--platform={platform}")


@_with_project(default=False)
def neon(session):
    """Test the Arm kernel under qemu. Needs aarch64-linux-gnu-g++ and qemu-aarch64."""
    _test(session, "neon")


@_with_project(default=False)
def jax_thorough(session):
    """Run the JAX tests that take longest to compile."""
    _test(session, "jax:thorough", "jax")


@_with_project(default=False)
def oldest(session):
    """Test the oldest supported version of each library. PyTorch's brings 7 GB."""
    _test(session, "numpy,torch,checkpoints,dask,cupy", "oldest")


@_with_project(default=False)
def outdated_torch(session):
    """Do as `outdated` does, for PyTorch. It brings 5 GB."""
    _test(session, "outdated", "torch-outdated")


@_with_project(default=False)
def harm_thorough(session):
    """Run the jobs of the differential suite with twenty seeds each."""
    _test(session, "harm:thorough", "flax-any", "transformers", "ecosystem")


@_with_project(default=False)
def operators(session):
    """Run PyTorch's own samples of each operator under `watch` and `locate`."""
    _test(session, "torch:operators", "operators")


@_with_project(default=False)
def cuda_huge(session):
    """Run the CUDA kernel's source on the CPU over more than 2**32 elements. Needs 5 GB."""
    _test(session, "cuda:huge", "cuda")


@nox.session(default=False, allow_parallel=False)
def gpu(session):
    """Test on a real GPU, again under compute-sanitizer, and then measure the speed."""
    _install(session, "test", "gpu")
    session.install(*PYPROJECT["project"]["dependencies"], "scikit-build-core", "cmake")
    session.run("python", "tests/hardware.py", *session.posargs)


@_with_project(default=False)
def paddle(session):
    """Test with real PaddlePaddle."""
    _test(session, "paddle", "paddle")


@_with_project(default=False)
def tensorflow(session):
    """Test with real TensorFlow."""
    _test(session, "tensorflow", "tensorflow")


@_with_project(default=False)
def browser(session):
    """Test the HTML page in Chromium, which must be on the PATH or named by CHROMIUM."""
    _test(session, "browser", "browser")


@_with_project(default=False)
def pretrained(session):
    """Compare distilgpt2 in float32 and in 16-bit types. Downloads 350 MB."""
    _test(session, "pretrained", "transformers")


@_with_project(default=False, allow_parallel=False)
def bench(session):
    """Measure speed and memory beside the peers. Run it on an idle machine."""
    _install(session, "jax", "torch", "paddle", "ecosystem", "transformers", "nvrtc")
    session.install(*(line for line in _requirements("downstream") if _name(line) == "diffrax"))
    session.install("flax", "keras", "zstandard", *_requirements("exported"))
    _install_project(session)
    everything = """measure gpu_overhead jit tracing solvers accuracy run monitor alerts testing cli
        formats"""
    for name in session.posargs or everything.split():
        session.run("python", f"benchmarks/{name}.py")
