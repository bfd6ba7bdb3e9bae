"""The ``arraycheck`` command."""
