"""The public surface, what importing costs, and the examples in the docs."""

import doctest
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import arraycheck as ac

from support.process import run_python

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ac, ac.testing)
    for name in module.__all__
    if name != "__version__"
}
# Results whose classes have no public name, and their methods.
UNNAMED = {
    "watch()": type(ac.watch()),
    "watch().start": ac.watch().start,
    "watch().stop": ac.watch().stop,
    "guard().replay": ac.guard(abs).replay,
}


def test_the_public_names():
    assert sorted(ac.__all__) == [
        *("Accuracy", "Adapter", "Alert", "Comparison", "Fit", "Monitor", "NonFiniteError"),
        *("Origin", "Record", "Stats", "__version__", "accuracy", "all_finite", "check", "compare"),
        *("configure", "dump", "fits", "flush", "guard", "has_inf", "has_nan", "load", "locate"),
        *("monitor", "options", "probe", "read_log", "stats", "step", "watch"),
    ]
    assert ac.__version__ == importlib.metadata.version("arraycheck")


def test_importing_and_checking_numpy_loads_no_other_library():
    done = run_python("""
        import sys, numpy as np, arraycheck as ac
        ac.check({"w": np.ones(3), "b": [1.0]})
        print(*sys.modules)
    """)
    heavy = {"jax", "torch", "cupy", "dask", "scipy", "pandas", "xarray", "array_api_compat"}
    assert not heavy & set(done.stdout.split())


def test_testing_needs_no_import_of_its_own():
    done = run_python("import arraycheck as ac; print(ac.testing.assert_close.__name__)")
    assert done.stdout == "assert_close\n"


def test_the_top_of_the_package_has_only_its_layers_and_private_modules():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    found = {module.name for module in pkgutil.iter_modules(ac.__path__)}
    assert {name for name in found if name[0] != "_"} == set(contracts["contracts"][0]["layers"])
    assert not found & set(ac.__all__)  # once imported, it would replace that function


def _example(name, text):
    """Make a test case of some examples, marked with the library that they import."""
    libraries = set(re.findall(r">>> import .*?\b(jax|torch|pandas)\b", text))
    libraries = {"ecosystem" if name == "pandas" else name for name in libraries}
    assert len(libraries) <= 1, f"no session would run {name}, which imports {libraries}"
    return pytest.param(text, id=name, marks=[pytest.mark.needs(library) for library in libraries])


def _run_examples(text):
    test = doctest.DocTestParser().get_doctest(text, {}, "docs", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize(
    "text", [_example(name, inspect.getdoc(public)) for name, public in (PUBLIC | UNNAMED).items()]
)
def test_docstring_examples(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _run_examples(text)


def _public_functions():
    for name, public in (PUBLIC | UNNAMED).items():
        if not inspect.isclass(public):
            yield pytest.param(public, id=name)
            continue
        for method, function in inspect.getmembers(public, inspect.isfunction):
            if name in PUBLIC and not method.startswith("_"):
                yield pytest.param(function, id=f"{name}.{method}")


@pytest.mark.parametrize("function", list(_public_functions()))
def test_docstrings_describe_each_parameter_and_the_result(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    _, *parts = re.split(r"^(\w+)\n-+\n", text, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    headings = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), re.MULTILINE)
    described = set(re.findall(r"\w+", " ".join(headings)))
    parameters = {p.name for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD}
    assert parameters - {"self"} <= described
    assert ("Returns" in sections) == (signature.return_annotation not in (None, "None"))


def test_the_api_reference_has_the_public_names_and_no_others():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def _transcripts():
    """Yield the interactive examples of each page."""
    for page in PAGES:
        if text := "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text(), re.DOTALL)):
            yield _example(page.name, text)


@pytest.mark.parametrize("text", list(_transcripts()))
def test_the_examples_in_the_docs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _run_examples(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_quickstart():
    done = run_example("quickstart.py")
    assert done.returncode == 0, done.stderr
    assert "on the cpu kernel" in done.stdout
    assert "There are NAN or INF" in done.stdout
    assert re.search(r"float16 overflow: exp of .*\n.*quickstart.py:\d+, in softmax", done.stdout)


@pytest.mark.needs("jax")
def test_the_origin_in_the_readme(monkeypatch):
    monkeypatch.chdir(ROOT)
    done = run_example("entropy.py")
    assert done.returncode == 0, done.stderr
    assert f"```text\n{done.stdout}```" in (ROOT / "README.md").read_text()


@pytest.mark.needs("ecosystem")
def test_the_weights_example(tmp_path):
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    weights = {"a": np.ones(3, ml_dtypes.bfloat16), "b": np.ones((2, 2), ml_dtypes.float8_e4m3fn)}
    save_file(weights, tmp_path / "sound.safetensors")
    weights["b"][1, 0] = np.nan
    save_file(weights, tmp_path / "poisoned.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "sound.safetensors").read_bytes()[:-2])

    assert run_example("check_weights.py", tmp_path / "sound.safetensors").returncode == 0
    done = run_example("check_weights.py", tmp_path / "poisoned.safetensors")
    assert done.returncode == 1
    assert re.search(r"b +float8_e4m3fn\[2, 2\] +cpu +1 NaN, first at \[1, 0\]", done.stdout)
    for name in ("cut.safetensors", "absent.safetensors"):
        done = run_example("check_weights.py", tmp_path / name)
        assert done.returncode == 2
        assert "Traceback" not in done.stderr


@pytest.mark.needs("flax")
def test_the_flax_example():
    done = run_example("skip_bad_updates.py")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"step (\d+): skipped", done.stdout) == ["40", "120"]
    first, last = map(float, re.search(r"loss went from (\S+) to (\S+)", done.stdout).groups())
    assert last < first / 10


@pytest.mark.needs("flax")
def test_the_monitored_flax_example():
    done = run_example("monitor_flax.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("step 130: loss is NaN")
    assert re.search(r"0 / 0, .*\n.*monitor_flax.py:21, in __call__", done.stdout)


@pytest.mark.needs("trainers")  # it needs only PyTorch, whose tests would run it twice
def test_the_overflow_example(tmp_path, monkeypatch):
    monkeypatch.setenv("ARRAYCHECK_OUTPUT_DIR", str(tmp_path))
    done = run_example("overflow.py")
    assert done.returncode == 0, done.stderr
    warned = re.search(r"step (\d+): the output of .* the limit of float16", done.stderr)
    failed = re.match(r"step (\d+): ", done.stdout)
    assert int(failed[1]) - int(warned[1]) >= 20
    assert re.search(r"float16 overflow: .*\n.*overflow.py:2[234], in forward", done.stdout)
    assert done.stdout.endswith("The weights are finite: True\n")

    command = [sys.executable, "-m", "arraycheck", "report", tmp_path, "--html", tmp_path / "page"]
    report = subprocess.run(command, capture_output=True, text=True)
    assert report.returncode == 1
    assert re.search(
        rf"{failed[1]}  non-finite .* float16 overflow: .*overflow.py:2", report.stdout
    )
    assert "Growth " in (tmp_path / "page").read_text()
