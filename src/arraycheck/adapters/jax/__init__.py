"""JAX."""

from .arrays import JaxAdapter

ADAPTER = JaxAdapter()
