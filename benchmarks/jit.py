"""What checks cost inside `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from timing import machine, race, row, section

import arraycheck as ac

rng = np.random.default_rng(0)


def timed(function, *args):
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*args))


def reductions():
    x = jnp.asarray(rng.standard_normal((2**12, 2**12), np.float32))

    def separate(x):
        counts = [mask.sum() for mask in (jnp.isnan(x), jnp.isinf(x), x == 0)]
        return *counts, x.min(), x.max(), x.mean()

    work = [
        ("a passing `probe`", lambda x: (ac.probe(x), None)[1], 2),
        ("`stats`", ac.stats, 8),
        ("`stats(x).ok`", lambda x: ac.stats(x).ok, None),
        ("`all_finite`", ac.all_finite, None),
        ("`jnp.isfinite(x).all()`", lambda x: jnp.isfinite(x).all(), None),
        ("six `jnp` calls", separate, None),
    ]
    section("2^24 float32 values.", "times `jnp.sum`")
    for name, function, target in work:
        seconds = race({"sum": timed(jnp.sum, x), "it": timed(function, x)}, 41)
        memory = jax.jit(function).lower(x).compile().memory_analysis().temp_size_in_bytes
        row(
            f"{name}, with {memory / 1e6:.1f} MB of temporaries",
            seconds["it"] / seconds["sum"],
            target,
        )


def training_step(watch):
    """Return SGD on a residual network of eight layers, each of whose outputs goes to `watch`."""

    def loss(layers, x):
        for number, (up, down) in enumerate(layers):
            x = watch(x + jax.nn.gelu(x @ up) @ down, f"layer{number}")
        return jnp.mean(x**2)

    def step(layers, x):
        return jax.tree.map(lambda w, g: w - 1e-3 * g, layers, jax.grad(loss)(layers, x))

    return step


def training():
    def random(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32) / 32)

    args = [(random(256, 1024), random(1024, 256)) for _ in range(8)], random(128, 256)
    plain = training_step(lambda x, _: x)
    seconds = race(
        {
            "plain": timed(plain, *args),
            "probed": timed(training_step(ac.probe), *args),
            "checkify": timed(checkify.checkify(plain, checkify.nan_checks), *args),
        },
        101,
    )
    section(f"A training step of {seconds['plain'] * 1e3:.0f} ms.", "times the plain step")
    row("with eight probes of value and gradient", seconds["probed"] / seconds["plain"], 1.1)
    row("under `checkify`, which checks every operation", seconds["checkify"] / seconds["plain"])


if __name__ == "__main__":
    print(f"{machine()}; jax {jax.__version__}")
    reductions()
    training()
