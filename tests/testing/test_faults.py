"""Planted faults are caught with the default tolerances, and the message says what is wrong."""

import itertools
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from arraycheck.testing import check_grad, check_output

from support.functions import CORRECT

rng = np.random.default_rng(0)
X, SQUARE = rng.standard_normal((8, 16)), rng.standard_normal((6, 6))
LONG, MILLION = rng.standard_normal((2, 8, 4096)), rng.standard_normal(10**6)
softmax = CORRECT["softmax"].fn


def times_at(x, index, factor):
    x = x.copy()
    x[index] *= factor
    return x


def in_place(x):
    x *= 2
    return x


def ignoring_strides(x):
    return 2 * as_strided(x, strides=np.empty(x.shape, x.dtype).strides)


def assuming_row_major(x):
    return 2 * x.ravel("K").reshape(x.shape)


def narrow_dot(a, b):
    return np.cumsum(a * b, axis=-1, dtype=np.float16)[..., -1].astype(a.dtype)


def dot(a, b):
    return np.sum(a * b, axis=-1)


def double(x):
    return 2 * x


def skipping_the_tail(x):
    return np.sum(x[..., :-1], axis=-1)


# The function, its arguments, the right function, the dtype, and what the message must say.
OUTPUT_FAULTS = {
    "one wrong element in a million": (
        lambda x: times_at(2 * x, 765_432, 1.01), (MILLION,), double, "float32",
        r"1 of 1,000,000 values differ[\s\S]*at \[765432\]",
    ),
    "scores beside a mask of -1e9": (
        lambda x, m: 1.001 * x + m, (SQUARE, -1e9 * np.tri(6)), np.add, "float32", "15 of 36",
    ),
    "scores beside a mask of -1e4": (
        lambda x, m: 2 * x + m, (SQUARE, -1e4 * np.tri(6)), np.add, "float16", "15 of 36",
    ),
    "the small half of a wide range": (
        lambda x: np.exp(x) * (x > 0), (np.linspace(-30, 30, 50),), np.exp, "float32", "differs",
    ),
    "ignored strides": (ignoring_strides, (X,), double, "float32", r"not contiguous \(strided"),
    "assumed order": (assuming_row_major, (X,), double, "float16", r"not contiguous \(transposed"),
    "float16 accumulator": (narrow_dot, tuple(LONG), dot, "float16", "differs from expected"),
    "float16 accumulator, one sum": (narrow_dot, tuple(abs(LONG[:, 0])), dot, "float16", "1 of 1"),
    "float16 accumulator in float32": (narrow_dot, tuple(LONG), dot, "float32", "8 of 8"),
    "float32 inside float64": (
        lambda x: np.exp(x.astype(np.float32)).astype(x.dtype), (X,), np.exp, "float64", "differs",
    ),
    "a lost tail": (skipping_the_tail, (LONG[0],), lambda x: x.sum(-1), "float32", "8 of 8"),
    "one-pass variance": (
        lambda x: np.mean(x * x, -1) - np.mean(x, -1) ** 2, (X + 1000,), None, "float32", "differs",
    ),
    "softmax that overflows": (
        lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), (10 * X,), None, "float16",
        "NaN in actual only",
    ),
    "log(1 + x) for log1p": (lambda x: np.log(1 + x), (1e-6 * X,), None, "float32", "differs"),
    "zeros for tiny values": (np.zeros_like, (1e-12 * X,), double, "float32", "128 of 128"),
    "biased variance": (
        lambda x: x.var(-1), (X,), lambda x: x.var(-1, ddof=1), "float16", "8 of 8",
    ),
    "ties rounded up": (
        lambda x: np.floor(x + 0.5), (np.arange(4) + 0.5,), np.round, "float16", "2 of 4",
    ),
    "promoted dtype": (lambda x: x * np.ones(16), (X,), None, "float32", "float64, not float32"),
    "dropped axis": (
        lambda x: x.sum(-1), (X,), lambda x: x.sum(-1, keepdims=True), "float32",
        r"has shape \(8,\), not \(8, 1\)",
    ),
    "changed input": (in_place, (X,), double, "float32", r"fn changed args\[0\]: 128 of 128"),
    "noise": (lambda x: x + 1e-3 * rng.random(x.shape, x.dtype), (X,), None, "float32", "differs"),
}  # fmt: skip


@pytest.mark.parametrize("name", OUTPUT_FAULTS)
def test_outputs(name):
    fn, args, right, dtype, message = OUTPUT_FAULTS[name]
    with pytest.raises(AssertionError, match=message):
        check_output(fn, args, expected=right, backends="numpy", dtypes=dtype)
    if right is not None:
        assert check_output(right, args, expected=right, backends="numpy", dtypes=dtype).passed


def softmax_vjp(g, x):
    y = softmax(x)
    return y * (g - np.sum(g * y, axis=-1, keepdims=True))


def sin_vjp(g, x):
    return g * np.cos(x)


def relu(x):
    return np.maximum(x, 0)


def relu_vjp(g, x):
    return g * (x > 0)


def drifting(calls=itertools.count()):  # noqa: B008
    return lambda g, x: np.nextafter(sin_vjp(g, x), 9) if next(calls) % 2 else sin_vjp(g, x)


def gather(x):
    return x[[0, 0, 1]]


def scatter(g, x, *, add):
    out = np.zeros_like(x)
    np.add.at(out, [0, 0, 1], g) if add else out.__setitem__([0, 0, 1], g)
    return out


def rounding_tanh(x):
    return np.tanh(x.astype(np.float32)).astype(x.dtype)


def tanh_vjp(g, x):
    return g * (1 - np.tanh(x) ** 2)


SPARSE = relu(MILLION[:10_000])
LAST = int(np.flatnonzero(SPARSE > 1)[-1])

# The function, its input, the right and the wrong gradient, the dtype, and the message.
GRADIENT_FAULTS = {
    "2% off": (
        np.sin, X, sin_vjp, lambda g, x: 1.02 * sin_vjp(g, x), "float32", r"ratio of 1\.02\)",
    ),
    "2% off in float32 alone": (
        np.sin, X, sin_vjp, lambda g, x: sin_vjp(g, x) * (1.02 if x.itemsize == 4 else 1),
        "float32", "differs from that in float64",
    ),
    "2% off in float16 alone": (
        np.sin, X, sin_vjp, lambda g, x: sin_vjp(g, x) * (1.02 if x.itemsize == 2 else 1),
        "float16", "differs from that in float64",
    ),
    "2% off, rounding to float32": (
        rounding_tanh, X[0], tanh_vjp, lambda g, x: 1.02 * tanh_vjp(g, x), "float32",
        r"ratio of 1\.0(2|199)",
    ),
    "zero, rounding to float32": (
        rounding_tanh, X, tanh_vjp, lambda g, x: 0 * g, "float32", "gradient -?0, differences",
    ),
    "softmax, the diagonal alone": (
        softmax, X, softmax_vjp, lambda g, x: g * softmax(x) * (1 - softmax(x)), "float16",
        "central differences",
    ),
    "softmax, zero as for a mean": (
        softmax, X, softmax_vjp, lambda g, x: softmax_vjp(np.ones_like(g), x), "float32",
        "central differences",
    ),
    "transposed": (
        np.sin, SQUARE, sin_vjp, lambda g, x: sin_vjp(g, x).T, "float32", "in 30 of 36 values",
    ),
    "transposed shape": (
        np.sin, X, sin_vjp, lambda g, x: sin_vjp(g, x).T, "float32",
        r"is float32\[16, 8\], not float32\[8, 16\]",
    ),
    "changing between runs": (np.sin, X, sin_vjp, drifting(), "float32", "not deterministic"),
    "ignored cotangent": (
        np.sum, X, lambda g, x: g * np.ones_like(x), lambda g, x: np.ones_like(x), "float32",
        "central differences",
    ),
    "ignored strides": (
        double, X, lambda g, x: 2 * g, lambda g, x: ignoring_strides(g), "float32",
        "not contiguous",
    ),
    "overwritten, not added": (
        gather, X[0], lambda g, x: scatter(g, x, add=True), lambda g, x: scatter(g, x, add=False),
        "float32", r"1 of 16 values\s+worst at \[0\]",
    ),
    "one element among kinks": (
        relu, SPARSE, relu_vjp, lambda g, x: times_at(relu_vjp(g, x), LAST, 1.02), "float32",
        rf"narrowed to the value at \[{LAST}\]",
    ),
    "a slope beyond both sides of a kink": (
        relu, SPARSE, relu_vjp, lambda g, x: relu_vjp(g, x) + 2 * g * (x == 0), "float32",
        "slopes at this kink",
    ),
    "a hole at a smooth point": (
        np.sin, SPARSE, sin_vjp, lambda g, x: sin_vjp(g, x) * (x != 0), "float32",
        "where the input is 0: gradient -?0,",
    ),
    "small elements beside large ones": (
        np.exp, np.linspace(-10, 10, 21), lambda g, x: g * np.exp(x),
        lambda g, x: g * np.exp(x) * (x > -5), "float32", "central differences",
    ),
    "a tiny function": (
        lambda x: 1e-20 * x, X, lambda g, x: 1e-20 * g, lambda g, x: 2e-20 * g, "float32",
        r"ratio of 2\)",
    ),
    "NaN": (
        np.abs, SPARSE, lambda g, x: g * np.sign(x), lambda g, x: g * x / np.abs(x), "float32",
        "is not finite",
    ),
    "changed cotangent": (
        double, X, lambda g, x: 2 * g, lambda g, x: in_place(g), "float32",
        "vjp changed the cotangent",
    ),
    "not conjugated": (
        np.sin, X + 1j * X[::-1], lambda g, x: g * np.conj(np.cos(x)), sin_vjp, "complex64",
        "(real|imaginary) part",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", GRADIENT_FAULTS)
def test_gradients(name):
    fn, x, right, wrong, dtype, message = GRADIENT_FAULTS[name]
    assert check_grad(fn, (x,), vjp=right, backends="numpy", dtypes=dtype).passed
    with pytest.raises(AssertionError, match=message):
        check_grad(fn, (x,), vjp=wrong, backends="numpy", dtypes=dtype)


def test_a_million_elements_cost_tens_of_evaluations():
    calls = itertools.count()

    def square(x):
        next(calls)
        return x * x

    options = {"backends": "numpy", "dtypes": "float32"}
    assert check_grad(square, (MILLION,), vjp=lambda g, x: 2 * g * x, **options).passed
    assert (passing := next(calls)) < 20
    with pytest.raises(AssertionError, match=r"value at \[765432\].*ratio of 1\.02\)"):
        check_grad(
            square, (MILLION,), vjp=lambda g, x: times_at(2 * g * x, 765_432, 1.02), **options
        )
    assert next(calls) - passing < 70


def failed_cells(message):
    header, *rows = message.split("\n\n")[1].splitlines()
    cells = (re.split(r"  +", row) for row in rows if not row.startswith("["))
    return [
        (backend, dtype)
        for backend, *statuses in cells
        for dtype, status in zip(header.split()[1:], statuses, strict=True)
        if status == "FAILED"
    ]


@pytest.mark.needs("torch")
def test_a_custom_function_that_is_wrong_in_bfloat16_alone(torch):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x.cos() * (1.15 if x.dtype == torch.bfloat16 else 1)

    with pytest.raises(AssertionError) as caught:
        check_grad(Sine.apply, (X,), backends="torch")
    assert failed_cells(str(caught.value)) == [("torch", "bfloat16")]


@pytest.mark.needs("torch")
def test_faults_of_torch_code(torch):
    options = {"backends": "torch", "dtypes": "float32"}
    with pytest.raises(AssertionError, match="gradient 0, differences"):
        check_grad(lambda x: x.detach().sin(), (X,), **options)
    with pytest.raises(AssertionError, match=r"\(strided\), fn raised RuntimeError: view size"):
        check_output(lambda x: x.view(-1), (X,), expected=np.ravel, **options)
    with pytest.raises(AssertionError, match=r"is a numpy\.ndarray, not an array of torch"):
        check_output(lambda x: 2 * x.numpy(), (X,), expected=double, **options)
    with pytest.raises(AssertionError, match=r"changed args\[0\]: it is now float32\[16, 8\]"):
        check_output(lambda x: x.t_(), (X,), expected=np.transpose, **options)


@pytest.mark.needs("jax")
def test_every_failing_cell_is_listed(jax):
    @jax.custom_vjp
    def sine(x):
        return jax.numpy.sin(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (1.02 * g * jax.numpy.cos(x),))
    with pytest.raises(AssertionError, match="4 of 4 combinations failed") as caught:
        check_grad(sine, (X,), backends=["jax", "jax:jit"], dtypes=["float64", "float32"])
    cells = itertools.product(["jax", "jax:jit"], ["float64", "float32"])
    assert failed_cells(str(caught.value)) == list(cells)


@pytest.mark.needs("jax")
def test_faults_of_jax_code(jax):
    options = {"expected": double, "dtypes": "float32"}
    with pytest.raises(AssertionError, match=r"the output is on \S+1\S*, not "):
        check_output(
            lambda x: jax.device_put(2 * x, jax.devices()[1]), (X,), backends="jax", **options
        )
    with pytest.raises(AssertionError, match=r"changed args\[0\]: .*donated"):
        check_output(jax.jit(double, donate_argnums=0), (X,), backends="jax", **options)
    with pytest.raises(AssertionError, match="fn raised Tracer") as caught:
        check_output(
            lambda x: 2 * x if x[0, 0] else x, (X,), backends=["jax", "jax:jit"], **options
        )
    assert failed_cells(str(caught.value)) == [("jax:jit", "float32")]


@pytest.mark.needs("jax")
def test_a_second_jax_device_is_compared_with_the_first_cpu(jax):
    def vjp(g, x):
        return g * (2 if x.devices() == {jax.devices()[1]} else 2.1)

    options = {"backends": "jax", "dtypes": "float32"}
    with jax.default_device(jax.devices()[1]):
        assert check_grad(double, (X,), **options).passed
        with pytest.raises(AssertionError, match="differs on the CPU"):
            check_grad(double, (X,), vjp=vjp, **options)


@pytest.mark.needs("strict")
def test_faults_that_need_a_device():
    import array_api_strict as xp

    options = {"backends": ["strict", "strict:device1"], "dtypes": "float32"}
    with pytest.raises(AssertionError, match=r"is on \S+CPU_DEVICE\S+, not \S+device1") as caught:
        check_output(
            lambda x: xp.ones(x.shape, dtype=x.dtype), (X,), expected=np.ones_like, **options
        )
    assert failed_cells(str(caught.value)) == [("strict:device1", "float32")]

    vjps = {"strict": lambda g, x: 2 * g, "strict:device1": lambda g, x: 2.1 * g}
    with pytest.raises(AssertionError, match="differs on the CPU") as caught:
        check_grad(double, (X,), vjp=vjps, **options)
    assert failed_cells(str(caught.value)) == [("strict:device1", "float32")]
