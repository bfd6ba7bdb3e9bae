"""A Flax and Optax training loop under a monitor, with `guard` for the line.

    pip install ".[jax]" flax optax
    python examples/monitor_flax.py

`observe` never waits for the device, so a failure is raised some steps after it happened, with its
own step's number. The loop keeps its last sound state, and runs the steps from there under `guard`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import arraycheck as ac


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
        return nn.Dense(1)(nn.tanh(nn.Dense(64)(x)))[:, 0]


model, optimizer = Regressor(), optax.adam(1e-2)


def train_step(state, x, y):
    params, moments = state
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, x) - y) ** 2))(params)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss, grads


def batch(step):
    x = jax.random.normal(jax.random.key(step), (128, 4))
    return x.at[7].multiply(step != 130), jnp.sign(x[:, 0])  # at step 130, a row is all padding


params = model.init(jax.random.key(0), batch(0)[0])
state, step = (params, optimizer.init(params)), jax.jit(train_step, donate_argnums=0)
try:
    with ac.monitor() as monitor:
        for number in range(300):
            if number % 50 == 0:
                monitor.flush()  # every step so far is sound
                saved_at, saved = number, jax.device_get(jax.tree.map(jnp.copy, state))
            state, loss, grads = step(state, *batch(number))
            monitor.observe(loss=loss, grads=grads, params=state[0])
except ac.NonFiniteError as error:
    print(f"{error}\n\nAgain from step {saved_at}:")
    guarded, state = ac.guard(jax.jit(train_step)), saved
    try:
        for number in range(saved_at, error.step + 1):
            state, loss, grads = guarded(state, *batch(number))
    except ac.NonFiniteError as again:
        print(again.origin)
