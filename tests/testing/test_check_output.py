"""What check_output runs, skips and refuses."""

import copy
import doctest
import inspect
import sys

import numpy as np
import pytest

from arraycheck import testing
from arraycheck.testing import check_output
from arraycheck.testing.fixture import Backend

X = np.random.default_rng(0).standard_normal((3, 4))
NUMPY = {"backends": "numpy"}


def double(x):
    return 2 * x


def statuses(report):
    return {(row.backend, row.dtype): row.status for row in report.rows}


@pytest.fixture
def numpy_alone(monkeypatch):
    for module in ("array_api_strict", "jax", "torch", "cupy"):
        monkeypatch.setitem(sys.modules, module, None)


def test_the_public_names_and_their_examples():
    assert testing.__all__ == [
        "Report",
        "assert_accurate",
        "assert_close",
        "assert_finite",
        "check_grad",
        "check_output",
    ]
    runner = doctest.DocTestRunner()
    for name in testing.__all__:
        public = getattr(testing, name)
        assert inspect.getdoc(public)
        for test in doctest.DocTestFinder().find(public, name, module=False, globs={}):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.usefixtures("numpy_alone")
def test_what_cannot_run_is_listed():
    report = check_output(double, (X,), dtypes=[np.float64, "float16", "bfloat16"])
    assert (len(report.passed), len(report.skipped)) == (2, 19)
    assert str(report).splitlines() == [
        "backend     float64      float16      bfloat16",
        "numpy       passed [1]   passed       skipped [2]",
        "strict      skipped [3]  skipped [3]  skipped [3]",
        "jax         skipped [4]  skipped [4]  skipped [4]",
        "jax:jit     skipped [4]  skipped [4]  skipped [4]",
        "torch       skipped [5]  skipped [5]  skipped [5]",
        "torch:cuda  skipped [5]  skipped [5]  skipped [5]",
        "cupy        skipped [6]  skipped [6]  skipped [6]",
        "[1] this is the reference, so its values are compared with nothing",
        "[2] NumPy has no bfloat16; to use that of ml_dtypes, name it in dtypes and pass "
        "{'numpy': fn}",
        "[3] array_api_strict is not installed",
        "[4] jax is not installed",
        "[5] torch is not installed",
        "[6] cupy is not installed",
    ]


@pytest.mark.usefixtures("numpy_alone")
def test_a_named_backend_that_is_missing_fails():
    with pytest.raises(AssertionError, match="it was asked for, but jax is not installed"):
        check_output(double, (X,), backends=["numpy", "jax"])
    with pytest.raises(AssertionError, match="it was asked for, but cupy is not installed"):
        check_output({"numpy": double, "cupy": double}, (X,))
    with pytest.raises(AssertionError, match="fn has no implementation for torch"):
        check_output({"numpy": double}, (X,), backends=["numpy", "torch"])
    assert check_output({"numpy": double, "cupy": double}, (X,), **NUMPY).passed


def test_nothing_having_run_fails():
    with pytest.raises(AssertionError, match=r"nothing ran[\s\S]*NumPy has no bfloat16"):
        check_output(double, (X,), dtypes="bfloat16", **NUMPY)
    with pytest.raises(
        AssertionError, match=r"nothing ran[\s\S]*1e\+06, which does not fit float16"
    ):
        check_output(double, (np.array([1e6]),), dtypes="float16", **NUMPY)


def test_inputs_that_round_to_zeros_check_nothing():
    with pytest.raises(AssertionError, match=r"nothing ran[\s\S]*too small for float16"):
        check_output(np.zeros_like, (1e-9 * X,), expected=double, dtypes="float16", **NUMPY)


@pytest.mark.parametrize(("x", "dtype"), [(X, "float64"), (np.arange(3), None)])
def test_the_reference_alone_is_not_a_pass(x, dtype):
    with pytest.raises(AssertionError, match="only the reference ran; pass expected="):
        check_output(double, (x,), dtypes=dtype, **NUMPY)
    # The other cases of a test that uses the fixture compare with it.
    assert check_output(double, (x,), dtypes=dtype, backends=Backend("numpy")).passed


@pytest.mark.needs("jax")
def test_the_value_of_the_fixture_can_be_copied(jax):
    assert copy.deepcopy(Backend("jax:jit")).xp is jax.numpy


def test_a_coarser_reference_is_listed():
    (row,) = check_output(double, (X,), expected=np.float32(2 * X), dtypes="float64", **NUMPY).rows
    assert row.reason == "expected is float32, and so is the tolerance of the output"


def test_a_jump_excuses_only_inputs_that_rounding_took_across_it():
    def check(middle):
        x = np.array([0, middle, 2.0])
        step = lambda x: (x > 1).astype(x.dtype)  # noqa: E731
        return check_output(step, (x,), expected=[0, 1, 1], dtypes="float16", **NUMPY)

    assert "1 value within rounding of a jump" in check(1.0001).passed[0].reason
    with pytest.raises(AssertionError, match="1 of 3 values differ"):
        check(1)


def test_a_list_of_scalars_is_read_as_the_result_is():
    def extremes(x):
        return [x.max(), x.argmax()]

    for expected in (extremes, [float(X.max()), int(X.argmax())]):
        assert len(check_output(extremes, (X,), expected=expected, **NUMPY).passed) == 3
    with pytest.raises(AssertionError, match="output 1 differs"):
        check_output(extremes, (X,), expected=[float(X.max()), -1], **NUMPY)


def test_a_numpy_scalar_beside_an_array_is_an_axis_or_a_flag():
    def total(x, axis, keepdims):
        assert (type(axis), type(keepdims)) == (int, bool)
        return x.sum(axis, keepdims=keepdims)

    assert check_output(total, (X, np.int64(1), np.True_), **NUMPY).passed


def test_the_types_of_ml_dtypes_run_on_numpy_when_asked_for():
    dtypes = ["bfloat16", "float8_e4m3fn"]
    assert len(check_output({"numpy": np.tanh}, (X,), dtypes=dtypes).passed) == 2
    with pytest.raises(AssertionError, match="2 of 2 combinations failed"):
        check_output({"numpy": np.sinh}, (X,), expected=np.tanh, dtypes=dtypes)


def test_the_reference_gets_the_rounded_inputs_and_the_other_arguments():
    seen = []

    def expected(x, index, scale):
        seen.append((x, index, scale))
        return scale * x[index]

    index = np.int32([2, 0])
    check_output(
        lambda x, i, s: s * x[i], (X, index, 2), expected=expected, dtypes="float16", **NUMPY
    )
    ((x, found, scale),) = seen
    assert (x.dtype, found.dtype, scale) == (np.float64, np.int32, 2)
    assert x.tolist() == X.astype(np.float16).tolist()


def test_the_callers_arrays_are_never_changed():
    x = X.copy()
    with pytest.raises(AssertionError, match=r"3 of 3 combinations failed"):
        check_output(lambda x: np.negative(x, out=x), (x,), **NUMPY)
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize("outputs", [0, [0], "0", ["0", "1.good"]])
def test_outputs_can_be_left_out(outputs):
    def fn(x):
        return 2 * x, {"good": x, "scratch": x * np.nan}, object()

    def expected(x):
        return 2 * x, {"good": x}

    assert check_output(fn, (X,), expected=expected, outputs=outputs, **NUMPY).passed
    assert check_output(fn, (X,), outputs=outputs, **NUMPY).passed
    with pytest.raises(AssertionError, match=r"output 1\.scratch has no counterpart in expected"):
        check_output(fn, (X,), expected=expected, outputs=[0, 1], **NUMPY)


def test_outputs_by_field_and_by_none():
    values = np.linalg.svd(X, compute_uv=False)
    assert check_output(np.linalg.svd, (X,), outputs="S", expected=values, **NUMPY).passed
    assert check_output(np.linalg.svd, (X,), expected=(None, values, None), **NUMPY).passed
    with pytest.raises(AssertionError, match="outputs names 3, but fn has only 0, 1, 2"):
        check_output(np.linalg.svd, (X,), outputs=3, **NUMPY)
    with pytest.raises(AssertionError, match="output 1 is missing"):
        check_output(lambda x: (x,), (X,), expected=(X, X), **NUMPY)


def test_nan_and_inf():
    x = np.array([-1.0, 0.0, 2.0])
    with pytest.raises(AssertionError, match="NaN in both: 1"):
        check_output(np.log, (x,), **NUMPY)
    assert len(check_output(np.log, (x,), equal_nan=True, **NUMPY).passed) == 3
    (row,) = check_output(np.exp, (10 * x,), dtypes="float16", **NUMPY).rows
    assert row.reason == "the output has values beyond the range of its dtype"


def test_given_tolerances_replace_the_defaults():
    def check(**options):
        return check_output(lambda x: 2.002 * x, (X,), expected=double, **options, **NUMPY)

    with pytest.raises(AssertionError, match="2 of 3 combinations failed"):
        check()
    assert check(rtol=2e-3).passed
    assert check(atol={"float64": 0.01, "float32": 0.01}).passed
    with pytest.raises(AssertionError, match="3 of 3 combinations failed"):
        check(atol=0, rtol=0)


def test_a_tolerance_for_floats_leaves_indices_exact():
    with pytest.raises(AssertionError, match="3 of 3 combinations failed"):
        check_output(lambda x: x.argmax() + 1, (X,), expected=np.argmax, atol=2, **NUMPY)


def test_an_output_dtype_that_is_meant():
    def total(x):
        return x.sum(dtype=np.promote_types(x.dtype, np.float32))

    with pytest.raises(AssertionError, match="is float32, not float16; if that is meant"):
        check_output(total, (X,), **NUMPY)
    assert len(check_output(total, (X,), output_dtype={"float16": "float32"}, **NUMPY).passed) == 3


def test_integers_and_complex_numbers():
    big = np.array([2**62 + 1, -3])
    assert statuses(check_output(np.abs, (big,), expected=[2**62 + 1, 3], **NUMPY)) == {
        ("numpy", "int64"): "passed"
    }
    with pytest.raises(AssertionError, match="worst absolute error 1 "):
        check_output(np.abs, (big,), expected=[2**62, 3], **NUMPY)
    report = check_output(np.abs, (big,), expected=abs, dtypes=["int8", "uint64", "int64"], **NUMPY)
    assert [row.dtype for row in report.skipped] == ["int8", "uint64"]
    with pytest.raises(AssertionError, match="is int64, not bool"):
        check_output(lambda x: (x > 0) * 1, (X,), expected=lambda x: x > 0, **NUMPY)
    with pytest.raises(AssertionError, match="is float64, not bool"):
        check_output(lambda x: (x > 0) * 1.0, (X,), expected=X > 0, **NUMPY)
    assert len(check_output(np.fft.rfft, (X,), **NUMPY).passed) == 3
    report = check_output(lambda z, x: (z * x, abs(z)), (X + 1j, X), **NUMPY)
    assert [row.dtype for row in report.passed] == ["complex128", "complex64"]


def test_a_tolerance_that_would_pass_anything_is_not_a_pass():
    report = check_output(lambda x: np.sin(3001 * x), (X + 5,), **NUMPY)
    assert "too ill-conditioned" in report.skipped[0].reason
    assert [row.dtype for row in report.passed] == ["float64", "float32"]


def test_an_error_in_the_function_is_a_failure_with_its_line():
    def fn(x):
        if x.dtype == np.float16:
            raise NotImplementedError("later")
        return x

    with pytest.raises(AssertionError, match=r"later\s+at .*test_check_output.py:\d+: raise Not"):
        check_output(fn, (X,), **NUMPY)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (X, {}, TypeError, r"args must be a tuple of NumPy arrays, such as \(x,\)"),
        ((1.0,), {}, ValueError, "args holds no NumPy array"),
        (({"w": X},), {}, TypeError, r"args\[0\] is a dict"),
        ((np.array(["a"]),), {}, TypeError, r"cannot use args\[0\]: .* strings"),
        ((X,), {"backends": "numpy:jit"}, ValueError, "there is no backend 'numpy:jit'"),
        ((X,), {"backends": [np]}, TypeError, "a backend is a string"),
        ((X,), {"backends": []}, ValueError, "backends is empty"),
        ((X,), {"dtypes": ["single"]}, ValueError, "dtypes has 'single'"),
        ((X,), {"fn": None}, TypeError, "fn must be a function"),
        ((X,), {"fn": {"torch": double}}, ValueError, "nothing to compare with"),
        ((X,), {"fn": lambda x: None}, AssertionError, "fn gave no array, but None"),
    ],
)
def test_bad_input(args, options, error, message):
    with pytest.raises(error, match=message):
        check_output(args=args, **{"fn": double, **NUMPY, **options})


@pytest.mark.needs("torch")
def test_a_function_that_numpy_cannot_run_needs_a_reference(torch):
    with pytest.raises(AssertionError, match="If fn is not for NumPy, pass expected="):
        check_output(torch.tanh, (X,), backends="torch")
    for x in (X, X[0, 0], X[:0]):
        report = check_output(
            lambda x: (torch.tanh(x), x.numel()),
            (x,),
            expected=(np.tanh(x), x.size),
            backends="torch",
        )
        assert len(report.passed) == 4


@pytest.mark.needs("jax")
@pytest.mark.parametrize("x64", [False, True])
def test_jax_has_64_bits_only_where_it_needs_them(jax, x64):
    seen = set()

    def fn(x, index):
        seen.add((x.dtype.name, index.dtype.name))
        raise ValueError

    with jax.enable_x64(x64):
        with pytest.raises(AssertionError, match="ValueError"):
            check_output(fn, (X, np.int64([1])), backends="jax", dtypes=["float64", "float32"])
        assert jax.config.jax_enable_x64 == x64
        assert seen == {("float64", "int64"), ("float32", "int64" if x64 else "int32")}
        big = np.int64([2**40])
        assert check_output(lambda x, i: i, (X, big), backends="jax", dtypes="float32").passed
