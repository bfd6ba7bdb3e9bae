"""Correct functions, written against the Array API, and seeded inputs for them."""

import math
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace


class Case(NamedTuple):
    fn: Any
    makers: tuple

    def args(self, seed=0):
        rng = np.random.default_rng(seed)
        return tuple(make(rng) for make in self.makers)


CORRECT = {}


def correct(*makers):
    def register(fn):
        def with_namespace(*args):
            return fn(array_namespace(*args), *args)

        with_namespace.__name__ = fn.__name__
        CORRECT[fn.__name__] = Case(with_namespace, makers)
        return fn

    return register


def normal(*shape, scale=1.0):
    return lambda rng: scale * rng.standard_normal(shape)


def positive(*shape):
    return lambda rng: rng.uniform(0.2, 3.0, shape)


# Most cases share these shapes, so that JAX compiles each operation once.
MATRIX, ROW, SQUARE, LONG = normal(8, 16), normal(16), normal(8, 8), normal(4096)


@correct(normal(8, 16, scale=3))
def softmax(xp, x):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


@correct(normal(8, 16, scale=3))
def logsumexp(xp, x):
    top = xp.max(x, axis=-1, keepdims=True)
    return top + xp.log(xp.sum(xp.exp(x - top), axis=-1, keepdims=True))


@correct(MATRIX, lambda rng: rng.integers(16, size=(8, 1)))
def cross_entropy(xp, logits, labels):
    return xp.mean(logsumexp(xp, logits) - xp.take_along_axis(logits, labels, axis=-1))


@correct(MATRIX, ROW, ROW)
def layer_norm(xp, x, gain, bias):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


@correct(MATRIX, ROW)
def rms_norm_in_float32(xp, x, gain):
    wide = xp.astype(x, xp.float32) if xp.finfo(x.dtype).bits < 32 else x
    scaled = wide / xp.sqrt(xp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return xp.astype(scaled, x.dtype) * gain


@correct(MATRIX, MATRIX, MATRIX)
def attention(xp, q, k, v):
    return softmax(xp, q @ k.mT / math.sqrt(q.shape[-1])) @ v


@correct(MATRIX, MATRIX, MATRIX, lambda rng: np.tri(8, dtype=bool))
def causal_attention(xp, q, k, v, visible):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return softmax(xp, xp.where(visible, scores, xp.full_like(scores, -math.inf))) @ v


@correct(LONG, LONG)
def dot(xp, a, b):
    return a @ b


@correct(LONG, LONG)
def sum_of_products(xp, a, b):
    return xp.sum(a * b)


@correct(LONG)
def mean_and_deviation(xp, x):
    mean = xp.mean(x)
    return {"mean": mean, "std": xp.sqrt(xp.mean((x - mean) * (x - mean)))}


@correct(SQUARE, MATRIX)
def matmul(xp, a, b):
    return a @ b


@correct(MATRIX, MATRIX, SQUARE)
def relu_network(xp, x, first, second):
    hidden = x @ first.mT + 0.1
    return xp.maximum(hidden, xp.zeros_like(hidden)) @ second


@correct(normal(8, 16, scale=2))
def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@correct(MATRIX)
def silu(xp, x):
    return x / (1 + xp.exp(-x))


@correct(normal(8, 16, scale=5))
def softplus(xp, x):
    return xp.maximum(x, xp.zeros_like(x)) + xp.log1p(xp.exp(-xp.abs(x)))


@correct(MATRIX, MATRIX)
def huber(xp, a, b):
    error = xp.abs(a - b)
    return xp.mean(xp.where(error < 1, 0.5 * error * error, error - 0.5))


@correct(MATRIX, MATRIX)
def cosine_similarity(xp, a, b):
    def total(x):
        return xp.sum(x, axis=-1, keepdims=True)

    return total(a * b) / xp.sqrt(total(a * a) * total(b * b))


@correct(MATRIX, MATRIX)
def kl_divergence(xp, a, b):
    log_p, log_q = a - logsumexp(xp, a), b - logsumexp(xp, b)
    return xp.sum(xp.exp(log_p) * (log_p - log_q), axis=-1, keepdims=True)


@correct(MATRIX, normal(8, 16, scale=4))
def rotation(xp, x, angle):
    return x * xp.cos(angle), x * xp.sin(angle)


@correct(MATRIX, MATRIX, positive(8, 16))
def adam_update(xp, weight, gradient, second):
    second = 0.99 * second + 0.01 * gradient * gradient
    return weight - 0.01 * gradient / (xp.sqrt(second) + 1e-4), second


@correct(MATRIX)
def cumulative_sum(xp, x):
    return xp.cumulative_sum(x, axis=-1)


@correct(MATRIX)
def row_maximum(xp, x):
    return xp.max(x, axis=-1, keepdims=True), xp.argmax(x, axis=-1)


@correct(normal(8, 16, scale=1e-3))
def small_values(xp, x):
    return xp.log1p(x) + x


@correct(normal(8, 16, scale=2))
def wide_range(xp, x):
    return xp.exp(x)


@correct(MATRIX)
def centred_sum(xp, x):
    return xp.sum(x - xp.mean(x, axis=-1, keepdims=True), axis=-1, keepdims=True)


@correct(MATRIX)
def stencil(xp, x):
    return x[:, 2:] - 2 * x[:, 1:-1] + x[:, :-2]


def _definite(rng):
    a = rng.standard_normal((8, 8))
    return a @ a.T + np.eye(8)


@correct(SQUARE, MATRIX)
def solve(xp, a, b):
    return xp.linalg.solve(a, b)


@correct(SQUARE)
def inverse(xp, a):
    return xp.linalg.inv(a)


@correct(_definite)
def cholesky(xp, a):
    return xp.linalg.cholesky((a + a.mT) / 2)


@correct(_definite)
def eigenvalues(xp, a):
    return xp.linalg.eigvalsh((a + a.mT) / 2)


@correct(SQUARE)
def singular_values(xp, a):
    return xp.linalg.svdvals(a)


@correct(SQUARE)
def log_determinant(xp, a):
    return xp.linalg.slogdet(a)[1]
