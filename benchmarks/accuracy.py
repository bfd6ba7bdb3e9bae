"""The time and the peak memory of `accuracy`, each as a multiple of the plain call's.

Time is measured after a first call, which for JAX compiles. Memory is the peak of a new process
over what it held before the inputs were made, so the plain call's includes its inputs.
"""

import resource
import subprocess
import sys

import numpy as np
from timing import machine, race, row, section

import arraycheck as ac


def formula(stable):
    def gain(x):
        rate = x * 0.5
        return (np.expm1(rate) if stable else np.exp(rate) - 1) / np.sqrt(rate * x)

    return gain, lambda scale: [np.linspace(1e-7, 1e-3, 10_000_000 // scale, dtype=np.float32)]


def regression():
    def fit(a, b):
        centred = a - a.mean(0)
        return np.linalg.solve(centred.T @ centred, centred.T @ b)

    def inputs(scale):
        a = np.random.default_rng(0).standard_normal((40_000 // scale, 400 // scale), np.float32)
        return [a, a.sum(1)]

    return fit, inputs


def small_steps():
    def integrate(x):
        for _ in range(500):
            x = x + 0.001 * np.sin(x)
        return x

    return integrate, lambda scale: [np.linspace(1, 2, 16, dtype=np.float32)]


def encoder(training):
    import torch

    def step(model, x):
        with torch.set_grad_enabled(training):
            y = model(x)
        return torch.autograd.grad(y[..., 0].mean(), list(model.parameters())) if training else y

    def inputs(scale):
        torch.manual_seed(0)
        width = 400 // scale
        layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0) for _ in range(4)]
        return [torch.nn.Sequential(*layers), torch.randn(128, 4, width)]

    return step, inputs


def perceptron():
    import jax

    def loss(weights, x):
        x, _ = jax.lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w), None), x, weights)
        return (x**2).mean()

    def inputs(scale):
        rng, width = np.random.default_rng(0), 800 // scale
        shapes = (6, width, width), (1024, width)
        return [jax.numpy.asarray(rng.standard_normal(s, np.float32) / 30) for s in shapes]

    return jax.jit(jax.grad(loss)), inputs


WORK = {
    "NumPy, a formula on 10 million elements": lambda: formula(stable=True),
    "NumPy, the same with a cancellation to explain": lambda: formula(stable=False),
    "NumPy, least squares on 40,000 x 400": regression,
    "NumPy, 1,500 operations on 16 elements": small_steps,
    "PyTorch, 4 transformer layers, forward": lambda: encoder(training=False),
    "PyTorch, the same with gradients": lambda: encoder(training=True),
    "JAX, the jitted gradient of 6 layers in a scan": perceptron,
}


def memory_ratio(name):
    command = [sys.executable, __file__, name]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def print_memory_ratio(name):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    function, inputs = WORK[name]()
    ac.accuracy(function)(*inputs(100))  # so that the imports are not counted
    before, args = peak(), inputs(1)
    getattr(function(*args), "block_until_ready", bool)()
    plain = peak()
    ac.accuracy(function)(*args)
    print((peak() - before) / (plain - before))


def time_ratio(name):
    function, inputs = WORK[name]()
    args = inputs(1)
    found = ac.accuracy(function)(*args)
    assert found.ok != ("cancellation" in name), found
    calls = {
        "plain": lambda: getattr(function(*args), "block_until_ready", bool)(),
        "accuracy": lambda: ac.accuracy(function)(*args),
    }
    seconds = race(calls, rounds=3)
    return seconds["accuracy"] / seconds["plain"]


def main():
    print(machine())
    # First, since a new process starts with the peak of its parent.
    section("accuracy, peak memory", "x the plain call")
    for name in WORK:
        if "16 elements" not in name:
            row(name, memory_ratio(name), 4)
    section("accuracy, time", "x the plain call")
    for name in WORK:
        row(name, time_ratio(name), 10)


if __name__ == "__main__":
    print_memory_ratio(sys.argv[1]) if len(sys.argv) > 1 else main()
