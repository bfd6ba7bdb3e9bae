"""What `guard`, `watch` and `locate` cost, beside each library's own checker."""

import contextlib
import resource
import subprocess
import sys
import time
import warnings

from timing import machine, race, row, section

import arraycheck as ac


def jax_step():
    """Return a step of Adam on a causal transformer of four layers, and its arguments."""
    import jax
    import jax.numpy as jnp

    width, heads, length, words = 128, 4, 64, 512
    keys = iter(jax.random.split(jax.random.key(0), 32))

    def weight(*shape):
        return jax.random.normal(next(keys), shape) / shape[0] ** 0.5

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    def loss(params, tokens):
        x = params["embedding"][tokens]
        for qkv, out, up, down in params["layers"]:
            q, k, v = jnp.split((normed(x) @ qkv).reshape(*tokens.shape, heads, -1), 3, -1)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
            x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ out
            x += jax.nn.gelu(normed(x) @ up) @ down
        logs = jax.nn.log_softmax(normed(x) @ params["embedding"].T)[:, :-1]
        return -(logs * jax.nn.one_hot(tokens[:, 1:], words)).sum(-1).mean()

    def step(state, tokens):
        params, first, second = state
        value, grads = jax.value_and_grad(loss)(params, tokens)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
        update = lambda w, m, v: w - 1e-5 * m / (jnp.sqrt(v) + 1e-8)  # noqa: E731
        return (jax.tree.map(update, params, first, second), first, second), value

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    params = {
        "embedding": weight(words, width),
        "layers": [[weight(*shape) for shape in shapes] for _ in range(4)],
    }
    state = params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    return step, state, jax.random.randint(next(keys), (5, length), 0, words)


def in_jax():
    import jax
    import jax.numpy as jnp
    from jax.experimental import checkify

    step, start, tokens = jax_step()

    def training(function, context=contextlib.nullcontext):
        state = jax.tree.map(jnp.copy, start)

        def call():
            nonlocal state
            with context():
                state, _ = jax.block_until_ready(function(state, tokens))

        return call

    jitted, donating = jax.jit(step), jax.jit(step, donate_argnums=0)
    checkified = jax.jit(checkify.checkify(step, checkify.nan_checks))
    seconds = race(
        {
            "plain": training(jitted),
            "guard": training(ac.guard(jitted)),
            "donating": training(donating),
            "guard, donating": training(ac.guard(donating)),
            "watch": training(ac.watch(jitted, level="report")),
            "watch inside": training(jax.jit(ac.watch(step, level="report"))),
            "checkify": training(lambda *args: checkified(*args)[1]),
            "debug_nans": training(jitted, lambda: jax.debug_nans(True)),
        },
        101,
    )
    plain = seconds["plain"]
    section(f"A JAX transformer step of {plain * 1e3:.0f} ms.", "times the plain step")
    row("`guard`", seconds["guard"] / plain, 1.03)
    row("`guard`, with donation in both", seconds["guard, donating"] / seconds["donating"], 1.03)
    row("`watch(jit(step))` at `report`", seconds["watch"] / plain, 1.25)
    row("`jit(watch(step))` at `report`", seconds["watch inside"] / plain)
    row("`checkify`", seconds["checkify"] / plain)
    row("`jax_debug_nans`, which checks only the result", seconds["debug_nans"] / plain)

    def drain(level, _):
        return level - 1 + 0 * jnp.sqrt(level), level

    scan = jax.jit(lambda level: jax.lax.scan(drain, level, length=100_000))
    began = time.perf_counter()
    origin = ac.locate(scan)(jnp.full(16, 99_990.5))
    assert (origin.op, origin.iteration, origin.exact) == ("sqrt", (99_991,), True)
    section("A `scan` of 100,000 steps that fails near its end.", "seconds")
    row("`locate`, with all its compiling", time.perf_counter() - began, 10)


def growth():
    """Print what must not grow faster than a job does, as a large case over a small one."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def guarded(length):
        history, weights = [0.5] * length, np.ones(8)
        step = ac.guard(lambda x: history.append(0.5) or x * weights)
        return lambda: step(weights)

    def located(count):
        inputs = [np.full(4, np.nan) for _ in range(count)]
        return lambda: ac.locate(lambda xs: sum(xs))(inputs)

    def watched(calls):
        function, x = ac.watch(jax.jit(lambda x: x * 2)), jnp.ones(4)
        for _ in range(calls):
            function(x)
        return lambda: function(x)

    def seconds_to_fail(count):
        def chain(x):
            for _ in range(count):
                x = jnp.sin(x) + 1
            return jnp.log(-x)

        began = time.perf_counter()
        with contextlib.suppress(ac.NonFiniteError):
            ac.watch(jax.jit(chain))(jnp.ones(8))
        return time.perf_counter() - began

    def ratio(make, small, large, rounds):
        seconds = race({"small": make(small), "large": make(large)}, rounds)
        return seconds["large"] / seconds["small"]

    section("Cost as a job grows. Flat is 1, and linear is 4.", "large over small")
    row("`guard` with a history of 100,000 losses, over 100", ratio(guarded, 100, 100_000, 301))
    row("a watched JAX function after 5,000 calls, over 10", ratio(watched, 10, 5000, 301))
    row("`locate` with 400 bad inputs, over 100", ratio(located, 100, 400, 5))
    seconds_to_fail(2)  # imports
    row(
        "a failing jitted `watch` of 240 operations, over 60",
        seconds_to_fail(120) / seconds_to_fail(30),
    )


def simulation():
    """Print what `state=` costs a step that updates its arrays in place."""
    import numpy as np

    class Wave:
        def __init__(self, size):
            self.u, self.v = np.random.default_rng(0).random((size, size)), np.zeros((size, size))

        def step(self):
            u, inner = self.u, np.s_[1:-1, 1:-1]
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            self.v[inner] += 0.1 * (around - 4 * u[inner])
            u += 0.1 * self.v

    section("A NumPy step of the wave equation, in place.", "times the plain step")
    for size in (100, 1000):
        wave = Wave(size)
        seconds = race({"plain": wave.step, "guard": ac.guard(wave.step, state=wave)}, 101)
        row(f"`guard(state=)` on a grid of {size} by {size}", seconds["guard"] / seconds["plain"])


def numpy_loops():
    """Print what `locate` costs a NumPy loop, where each statement has a fixed price."""
    import numpy as np

    def oscillate(x, v, steps):
        for _ in range(steps):
            force = -np.sin(x) - 0.1 * v
            v = v + 0.01 * force
            x = x + 0.01 * v
        return x

    def count(steps):
        total = 0.0
        for _ in range(steps):
            total = total + 0.5
        return total

    def times(function, *args):
        located = ac.locate(function)
        return race({"plain": lambda: function(*args), "locate": lambda: located(*args)}, 7)

    section("`locate` on healthy loops in NumPy and plain Python.", "figure")
    for size, steps in (10, 2000), (10_000, 300), (1_000_000, 10):
        seconds = times(oscillate, np.linspace(0, 1, size), np.zeros(size), steps)
        ratio = seconds["locate"] / seconds["plain"]
        row(f"times the plain loop, with arrays of {size:,} values", ratio, 3)
    steps = 20_000  # of two statements each
    seconds = times(count, steps)
    added = seconds["locate"] - seconds["plain"]
    row("µs added to a statement on Python floats", added / (2 * steps) * 1e6)


def torch_step():
    """Return distilgpt2, and a step of AdamW on 4 sequences of 128 tokens."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    tokens = torch.randint(50_000, (4, 128), generator=torch.manual_seed(0))

    def step():
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def in_torch():
    import torch

    _, step = torch_step()

    def anomaly():
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            step()

    watched = ac.watch(step, level="report")
    seconds = race({"plain": step, "guard": ac.guard(step), "watch": watched, "peer": anomaly}, 9)
    plain = seconds["plain"]
    section(f"A distilgpt2 step of {plain:.1f} s in PyTorch.", "times the plain step")
    row("`guard`", seconds["guard"] / plain, 1.05)
    row("`watch` at `report`", seconds["watch"] / plain, 1.2)
    row("`detect_anomaly`, which checks only the backward pass", seconds["peer"] / plain)


def planted():
    """Print the time and peak memory of a step with a NaN in it, plain and then under `locate`."""
    model, step = torch_step()
    step()
    began = time.perf_counter()
    step()
    figures = [time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]
    model.transformer.h[1].mlp.act.register_forward_hook(lambda _, x, y: y + 0 * (3 - y).sqrt())
    began = time.perf_counter()
    origin = ac.locate(step)()
    assert (origin.op, origin.name, origin.exact) == ("sqrt", "transformer.h.1.mlp", True), origin
    print(*figures, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]]()
        sys.exit()
    print(machine(), flush=True)
    # Each library has the processor, and the count of peak memory, to itself.
    for part in ("growth", "simulation", "numpy_loops", "in_jax", "in_torch"):
        subprocess.run([sys.executable, __file__, part], check=True)
    output = subprocess.check_output([sys.executable, __file__, "planted"])
    plain_time, plain_memory, located_time, located_memory = map(float, output.split())
    row("`locate` with a NaN planted in the second layer", located_time / plain_time, 3)
    row("the same, in peak memory", located_memory / plain_memory, 2)
