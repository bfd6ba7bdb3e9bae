"""The pytest plugin, in runs of its own."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

WARNINGS = "filterwarnings =\n  error\n  ignore:Module already imported so cannot be rewritten"
NUMPY_ALONE = """
    import sys
    sys.modules.update(dict.fromkeys(["array_api_strict", "jax", "torch", "cupy"]))
"""
TESTS = """
    import numpy as np, pytest
    from arraycheck.testing import assert_close, check_output

    def test_fixture(arraycheck_backend):
        x = arraycheck_backend.asarray([1, 4], "float32")
        assert_close(arraycheck_backend.xp.sqrt(x), [1, 2])
        check_output(abs, (np.ones(2),), expected=abs, backends=arraycheck_backend)

    def test_default():
        check_output(abs, (np.ones(2),), expected=abs)
"""


@pytest.fixture
def run(tmp_path):
    def run(tests, *options, conftest=NUMPY_ALONE, ini="", autoload=False):
        # Loading every plugin that is installed takes longer than these runs do.
        plugins = ["-p_arraycheck_pytest", *["-pxdist.plugin"] * ("-n1" in options)]
        options = options if autoload else (*plugins, *options)
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {"COLUMNS": "200"} | ({} if autoload else {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{WARNINGS}\n{ini}")
        (tmp_path / "conftest.py").write_text(textwrap.dedent(conftest))
        (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--strict-markers",
            "-rA",
            "--color=no",
            *options,
        ]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_until_it_is_used_it_imports_prints_and_takes_nothing(run):
    tests = """
        import sys

        def test_it(request):
            assert "_arraycheck_pytest" in sys.modules
            assert not {"arraycheck", "numpy"} & set(sys.modules)
            assert not [name for name in request.fixturenames if "arraycheck" in name]
    """
    others = [f"-pno:{name}" for name in ("hypothesispytest", "jaxtyping", "zarr")]
    status, output = run(tests, "-q", *others, conftest="", autoload=True)
    assert status == 0, output
    assert "arraycheck" not in output


@pytest.mark.parametrize("options", [(), ("-n1",)], ids=["alone", "xdist"])
def test_the_fixture_and_the_summary(run, options):
    status, output = run(TESTS, *options)
    assert status == 0, output
    assert "2 passed, 6 skipped" in output
    assert "PASSED test_it.py::test_fixture[numpy]" in output
    summary = output.partition("arraycheck: not checked")[2]
    assert "skipped numpy bfloat16 in 2 tests: NumPy has no bfloat16" in summary
    assert re.search(r"skipped jax:jit .*in 2 tests: jax is not installed", summary)


def test_the_option_selects_for_the_fixture_and_for_the_checks(run):
    status, output = run(TESTS, "--arraycheck-backends=numpy", ini="arraycheck_backends = jax")
    assert status == 0, output
    assert "2 passed in" in output
    assert "not installed" not in output


@pytest.mark.parametrize(
    ("options", "ini", "message"),
    [
        (["--arraycheck-backends=numpy,jax"], "", "asks for jax, but jax is not installed"),
        (["--arraycheck-backends=jax", "-n1"], "", "asks for jax, but jax is not installed"),
        ([], "arraycheck_backends = tf", "there is no backend 'tf'"),
        (["--arraycheck-backends="], "", "names no backend"),
    ],
)
def test_a_selection_that_cannot_run_stops_the_run(run, options, ini, message):
    status, output = run(TESTS, *options, ini=ini)
    assert status != 0
    assert message in output
    assert "INTERNALERROR" not in output


def test_a_test_may_name_its_own_backends(run):
    tests = """
        import pytest

        @pytest.mark.parametrize("arraycheck_backend", ["numpy", "jax"], indirect=True)
        def test_it(arraycheck_backend):
            assert arraycheck_backend == "numpy"
    """
    _, output = run(tests)
    assert "jax was asked for, but jax is not installed" in output
    assert "1 passed, 1 error" in output
    assert "1 passed, 1 skipped" in run(tests, "--arraycheck-backends=numpy")[1]


def test_the_marker_covers_the_test_and_not_its_fixtures(run):
    conftest = """
        import contextlib, arraycheck, pytest

        active = []

        @contextlib.contextmanager
        def watch(**options):
            active.append(options)
            try:
                yield
            finally:
                active.pop()

        arraycheck.watch = watch

        @pytest.fixture
        def watches():
            assert not active
            yield active
            assert not active
    """
    tests = """
        import pytest

        @pytest.mark.arraycheck_watch(allow="-inf")
        def test_marked(watches):
            assert watches == [{"allow": "-inf"}]

        def test_plain(watches):
            assert not watches

        @pytest.mark.arraycheck_watch("report")
        def test_positional():
            pass
    """
    _, output = run(tests, conftest=conftest)
    assert "1 failed, 2 passed in" in output
    assert "arraycheck_watch takes only keyword arguments" in output


@pytest.mark.needs("torch")
def test_the_marker_fails_a_test_at_a_nan_that_is_discarded(run):
    tests = """
        import numpy as np, pytest, torch
        from arraycheck.testing import check_grad, check_output

        def discarding():
            return torch.tensor([-1.0]).log().nan_to_num()

        @pytest.mark.arraycheck_watch
        def test_marked():
            assert discarding() == 0

        def test_plain():
            assert discarding() == 0

        @pytest.mark.arraycheck_watch(allow="nan")
        def test_allowed():
            assert discarding() == 0

        @pytest.mark.arraycheck_watch
        def test_checks():
            args = (np.arange(6.0).reshape(2, 3),)
            assert len(check_output(torch.sin, args, expected=np.sin, backends="torch").passed) == 4
            assert len(check_grad(torch.sin, args, backends="torch").passed) == 4
    """
    _, output = run(tests, conftest="")
    assert "1 failed, 3 passed" in output, output
    assert re.search(r"FAILED test_it.py::test_marked - \S*NonFiniteError", output)
    assert re.search(r"op=\S*log", output)
