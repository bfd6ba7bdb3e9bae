"""A Flax and Optax training loop that skips an update whose gradients are not finite.

    pip install ".[jax]" flax optax
    python examples/skip_bad_updates.py

`stats` inside `jit` is plain device code with no callback. The step branches on `.ok` and returns
the statistics, which the host reads only when an update was skipped.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import arraycheck as ac


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.tanh(nn.Dense(64)(x)))[:, 0]


model, optimizer = Regressor(), optax.adam(1e-2)


@jax.jit
def train_step(params, state, x, y):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, x) - y) ** 2))(params)
    health = ac.stats(grads["params"], "grads")

    def update():
        updates, new_state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), new_state

    params, state = jax.lax.cond(health.ok, update, lambda: (params, state))
    return params, state, loss, health


def batch(step):
    x = jax.random.normal(jax.random.key(step), (128, 4))
    y = jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    if step in (40, 120):  # a sensor dropped out
        x = x.at[7, 2].set(jnp.inf)
    return x, y


params = model.init(jax.random.key(0), batch(0)[0])
state, losses = optimizer.init(params), []
for step in range(300):
    params, state, loss, health = train_step(params, state, *batch(step))
    losses.append(loss)
    if not health.ok:
        print(f"step {step}: skipped\n{health}\n")

ac.check(params, "params")
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} and the parameters are finite.")
