"""A gradient that is NaN though the value is fine. Needs JAX."""

import jax
import jax.numpy as jnp

import arraycheck as ac


def entropy(counts):
    p = counts / 8
    logs = jnp.log(p)
    return -jnp.sum(p * jnp.where(p > 0, logs, 0))


print(ac.locate(jax.jit(jax.grad(entropy)))(jnp.array([5.0, 0.0, 3.0])))
