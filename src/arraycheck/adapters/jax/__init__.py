"""JAX."""

from .tracing import JaxAdapter

ADAPTER = JaxAdapter()
