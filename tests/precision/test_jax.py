"""`accuracy` on JAX: compiled programs, loops, derivatives and random numbers."""

import gc
import weakref

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.precision import expansion

from support.precision import assert_blames

pytestmark = pytest.mark.needs("jax")

TINY = np.logspace(-7, -5, 8, dtype=np.float32)


@pytest.fixture
def jnp(jax):
    return jax.numpy


def gain(x):
    from jax import numpy as jnp

    return (jnp.exp(x) - 1) / x  # culprit


def quick_and_thorough(quick, thorough):
    """Mark the parameters, since those that take long to compile run only in `jax_thorough`."""
    return [
        pytest.param(value, marks=pytest.mark.needs(backend))
        for backend, values in {"jax": quick, "jax:thorough": thorough}.items()
        for value in values
    ]


@pytest.mark.parametrize("dtype", quick_and_thorough(["float32"], ["float16", "bfloat16"]))
def test_a_healthy_model_is_ok_forward_and_backward(jax, jnp, dtype):
    rng = np.random.default_rng(0)
    shapes = {"embed": (20, 32), "layers": (3, 4, 32, 32), "key_bias": (32,), "out": (32, 20)}
    params = {k: jnp.asarray(rng.standard_normal(s) / 32**0.5, dtype) for k, s in shapes.items()}

    def loss(params, tokens, key):
        def layer(x, weights):
            q, k, v, w = weights
            y = jax.nn.standardize(x - x.mean(-1, keepdims=True))
            scores = y @ q @ (y @ k + params["key_bias"]).T / 6
            scores = jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf)
            x = x + jax.nn.softmax(scores) @ y @ v
            return x + jax.nn.relu(x @ w), None

        x = params["embed"][tokens] + jax.random.normal(key, (16, 32), dtype)
        x, _ = jax.lax.scan(
            jax.checkpoint(layer), x * jax.random.bernoulli(key, 0.9, x.shape), params["layers"]
        )
        return -jax.nn.log_softmax(x @ params["out"])[jnp.arange(16), tokens].mean()

    found = ac.accuracy(jax.jit(jax.value_and_grad(loss)))(
        params, jnp.arange(16), jax.random.key(0)
    )
    assert found.ok, found
    assert found.error > 0


@pytest.mark.parametrize("transform", ["eager", "jit", "vmap", "checkpoint", "cond", "custom_jvp"])
def test_the_line_is_found_under_each_transformation(jax, jnp, transform):
    custom = jax.custom_jvp(gain)
    custom.defjvp(lambda x, t: (custom(*x), t[0]))
    function = {
        "eager": gain,
        "jit": jax.jit(gain),
        "vmap": jax.vmap(jax.jit(gain)),
        "checkpoint": jax.jit(jax.checkpoint(gain)),
        "cond": lambda x: jax.lax.cond(x[0] > 0, gain, jnp.sin, x),
        "custom_jvp": jax.jit(custom),
    }[transform]
    assert_blames(ac.accuracy(function)(jnp.asarray(TINY)), "cancellation")
    assert ac.accuracy(function)(jnp.ones(8)).ok


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_arguments(jax, dtype):
    assert_blames(ac.accuracy(jax.jit(gain))(TINY.astype(dtype)), "cancellation")
    assert_blames(
        ac.accuracy(lambda x: gain(jax.numpy.asarray(x)))(TINY.astype(dtype)), "cancellation"
    )


def test_constants_from_python_and_numpy(jax, jnp):
    def scaled(x):
        return x * jnp.array([0.5, 1.5]) * jnp.asarray(np.linspace(0.1, 0.7, 2)) * 0.3

    assert ac.accuracy(scaled)(jnp.ones(2)).ok
    assert ac.accuracy(jax.jit(scaled))(jnp.ones(2)).ok


@pytest.mark.parametrize(
    "loop", quick_and_thorough(["scan", "while"], ["reversed", "while under vmap"])
)
def test_a_sum_in_a_loop(jax, jnp, loop):
    def add(total, term):
        return total + term  # culprit

    def by_scan(x):
        body = lambda total, term: (add(total, term),) * 2  # noqa: E731
        return jax.lax.scan(body, 0 * x[0], x, reverse=loop == "reversed")[1]

    def by_while(x, count=400):
        return jax.lax.fori_loop(0, jnp.asarray(count), lambda i, t: add(t, x[i]), 0 * x[0])

    def by_lanes(x):
        return jax.vmap(by_while, (None, 0))(x, jnp.array([3, 400]))

    function = {"while": by_while, "while under vmap": by_lanes}.get(loop, by_scan)
    found = ac.accuracy(jax.jit(function))(jnp.ones(400, "bfloat16"))
    assert_blames(found, "accumulation")
    assert found.error == pytest.approx((400 - 256) / 400)
    assert found.culprits[0].iteration[0] >= 256
    assert f"test_jax.py:{add.__code__.co_firstlineno + 1}" in " ".join(found.needs_wider)


def test_a_loop_that_is_too_long_to_take_apart(jax, jnp, monkeypatch):
    monkeypatch.setattr(expansion, "MAX_STEPS", 10)
    total = jax.jit(lambda x: jax.lax.scan(lambda t, term: (t + term, None), 0 * x[0], x)[0])
    (culprit,) = ac.accuracy(total)(jnp.ones(400, "bfloat16")).culprits
    assert not culprit.exact
    assert "somewhere inside it" in culprit.reason


def test_a_loop_that_ends_elsewhere_in_float64(jax, jnp):
    def halved(x):
        return jax.lax.while_loop(lambda e: x + e > x, lambda e: e / 2, x)  # culprit

    found = ac.accuracy(jax.jit(halved))(jnp.float32(1))
    assert_blames(found, "near tie")
    assert found.error == 2.0**29 - 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_in_the_backward_pass_has_its_forward_line(jax, jnp, compiled):
    def loss(x):
        with jax.named_scope("gate"):
            return jnp.tanh(x).sum()  # culprit

    gradient = jax.jit(jax.grad(loss)) if compiled else jax.grad(loss)
    found = ac.accuracy(gradient)(jnp.linspace(5, 7, 8))
    assert_blames(found, "cancellation")
    assert (found.culprits[0].phase, found.culprits[0].name) == ("backward", "gate")


def test_a_relu_at_a_near_tie_is_no_finding(jax, jnp):
    gradient = jax.jit(jax.grad(lambda x: jax.nn.relu(jnp.exp(x) - 1).sum()))
    assert ac.accuracy(gradient)(jnp.linspace(-1, 1, 100).at[0].set(1e-9)).ok
    assert not ac.accuracy(gradient)(jnp.full(100, 1e-9)).ok


def test_an_ill_conditioned_solve(jax, jnp):
    def solved(matrix):
        return jnp.linalg.solve(matrix, jnp.ones(6))  # culprit

    hilbert = 1 / (np.arange(6)[:, None] + np.arange(1, 7))
    found = ac.accuracy(jax.jit(solved))(jnp.asarray(hilbert))
    assert_blames(found, "ill-conditioned")
    condition = np.linalg.cond(hilbert.astype(np.float32).astype(np.float64))
    assert f"condition number {condition:.2g}" in found.culprits[0].reason


def test_a_sharded_program(jax, jnp):
    mesh, spec = jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x")
    function = jax.jit(jax.shard_map(gain, mesh=mesh, in_specs=spec, out_specs=spec))
    assert ac.accuracy(function)(jnp.ones(8)).ok
    found = ac.accuracy(function)(jnp.asarray(TINY))
    assert found.error > found.rtol
    assert not found.culprits[0].exact


@pytest.mark.parametrize("x64", [False, True])
def test_nothing_happens_twice_and_the_settings_stay(jax, jnp, x64):
    printed, traced = [], []

    def step(x):
        traced.append(jax.config.jax_enable_x64)
        jax.debug.callback(printed.append, x.size)
        return gain(x)

    with jax.enable_x64(x64):
        x = jnp.asarray(TINY)
        assert ac.accuracy(jax.jit(step, donate_argnums=0))(x).needs_wider
        jax.effects_barrier()
        assert (len(printed), traced, jax.config.jax_enable_x64) == (1, [x64], x64)
        assert np.array_equal(x, TINY)


def test_a_function_that_is_dropped_is_freed(jax, jnp):
    table = jnp.arange(1.0, 9.0)
    function = jax.jit(lambda x, table=table: gain(x) * table)
    assert not ac.accuracy(function)(jnp.asarray(TINY)).ok
    reference = weakref.ref(table)
    del function, table
    jax.clear_caches()
    gc.collect()
    assert reference() is None


def test_what_cannot_be_compared(jax, jnp):
    from jax.experimental import io_callback

    calls = []

    def halved(x):
        calls.append(x)
        return np.asarray(x) / 2

    functions = {
        "pure_callback runs code": jax.jit(lambda x: jax.pure_callback(halved, x, x) * 3),
        "io_callback, whose effect": jax.jit(lambda x: io_callback(halved, x, x) * 3),
        "may go the other way": lambda x: x * 2 if (1 + x / 1000 == 1).all() else x * 3,
        "not traced": lambda x: jnp.asarray(np.cos(np.asarray(x)) - 1 + np.asarray(x)) / x,
    }
    for words, function in functions.items():
        found = ac.accuracy(function)(jnp.asarray(TINY))
        assert not found.ok
        assert words in " ".join(found.skipped), found
    assert len(calls) == 2
    with pytest.raises(TypeError, match=r"accuracy\(jit\(f\)\)"):
        jax.jit(lambda x: ac.accuracy(gain)(x).error)(TINY)
