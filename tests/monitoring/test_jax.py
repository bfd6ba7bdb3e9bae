"""`observe` with the results of jitted steps."""

import functools
import math
import threading

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support.origins import expect, failure
from support.process import run_jax_job

pytestmark = pytest.mark.needs("jax")


def make_step(jax):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(params, x):
        loss, grads = jax.value_and_grad(lambda p: jax.numpy.sqrt(p["w"] * x).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), loss, grads

    return step


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_failure_names_its_true_step_though_the_arrays_are_donated(jax, is_sharded):
    params, step = {"w": jax.numpy.ones(8)}, make_step(jax)
    if is_sharded:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
        params = jax.device_put(params, jax.sharding.NamedSharding(mesh, jax.P("x")))

    def train(params):
        with ac.monitor() as watching:
            for number in range(12):
                params, loss, grads = step(params, 0.0 if number == 7 else 1.0)
                watching.observe(params=params, loss=loss, grads=grads, rate=jax.numpy.ones(()))

    error = failure(train, params)
    assert error.step == 7
    assert "step 7: grads.w holds NaN" in str(error)


def test_dispatch_does_not_wait(jax, monitor):
    release = threading.Event()

    def blocked(x):
        assert release.wait(60)
        return x

    @jax.jit
    def step(x):
        loss = (x @ x).mean()  # large enough to be dispatched to another thread
        return jax.pure_callback(blocked, loss, loss)

    watching, x = monitor(), jax.numpy.ones((600, 600))
    release.set()
    watching.observe(loss=step(x))
    watching.flush()
    release.clear()
    try:
        # It runs after a long computation, so that JAX cannot choose to run it at once.
        loss = step(
            jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x * math.nan, x))(x)
        )
        watching.observe(loss=loss)
        assert (watching.step, loss.is_ready()) == (2, False)
    finally:
        release.set()
    assert failure(watching.flush).step == 1


def test_skipped_steps_are_counted_in_order(jax, monitor):
    logged = []
    watching = monitor(on_failure="skip", log=lambda scalars, step: logged.append(step))
    for number in range(6):
        watching.observe(loss=jax.numpy.float32(math.inf if number in (1, 4) else 1))
    watching.observe(loss=math.nan)
    assert [alert.step for alert in watching.alerts] == [1, 4, 6]
    assert (logged, watching.skipped) == (list(range(7)), 3)


@pytest.mark.parametrize(
    "dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.complex64]
)
def test_every_kind_of_leaf(jax, monitor, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    watching = monitor(on_failure="skip")
    others = {"key": jax.random.key(0), "count": jax.numpy.int32(3), "empty": jax.numpy.ones(0)}
    for special in (largest, math.nan, math.inf, -math.inf):
        x = jax.numpy.asarray(np.array([largest, special, -largest], dtype))
        watching.observe(
            state=others | {"x": x, "elsewhere": jax.device_put(1.0, jax.devices()[1])}
        )
    assert [(alert.step, alert.name) for alert in watching.alerts] == [
        (n, "state.x") for n in (1, 2, 3)
    ]


def test_the_figures(jax, monitor, tmp_path):
    logged, grads = [], {"a": jax.numpy.array([3.0, 0.0]), "b": jax.numpy.float16([[-4.0]])}
    with ac.options(output_dir=tmp_path):
        watching = monitor(every=2, log=lambda scalars, _: logged.append(scalars))
        for _ in range(2):
            watching.observe(loss=jax.numpy.array([1.0, 2.0]), grads=grads)
        watching.flush()
    assert [(s["arraycheck/loss"], s["arraycheck/grad_norm"]) for s in logged] == [(1.5, 5)] * 2
    assert [(r.name, r.num_zero) for r in ac.read_log(tmp_path)][1:] == [
        ("grads.a", 1),
        ("grads.b", 0),
    ]


def test_inside_jit_it_is_an_error(jax, monitor):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: monitor().observe(loss=x))(1.0)


def test_guard_gives_the_line_and_the_monitor_the_step(jax):
    @ac.guard
    @jax.jit
    def step(x):
        return jax.numpy.log(x)  # ORIGIN

    watching = ac.monitor()

    def train():
        with watching:
            for x in (3.0, 2.0, -1.0):
                watching.observe(loss=step(x))

    error = failure(train)
    assert (error.step, watching.alerts[0].origin) == (2, expect(error.origin))


def test_all_processes_raise_at_the_same_call():
    ranks = run_jax_job("""
        import numpy as np, arraycheck as ac
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
        sharding = jax.sharding.NamedSharding(mesh, jax.P("x"))
        monitor = ac.monitor()
        try:
            for step in range(20):
                own = np.full(4, np.nan if (step, rank) == (3, 1) else 1, np.float32)
                monitor.observe(grads=jax.make_array_from_process_local_data(sharding, own))
        except ac.NonFiniteError as error:
            print(error.step, step)
    """)
    assert [done.stdout.splitlines()[-1] for done in ranks] == ["3 7"] * 2
