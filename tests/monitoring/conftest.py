import importlib

import pytest


@pytest.fixture
def kit():
    return importlib.import_module("support.training")


@pytest.fixture
def monitor():
    """`arraycheck.monitor`, whose monitors are closed after the test."""
    import arraycheck as ac

    made = []
    yield lambda *args, **kwargs: made.append(ac.monitor(*args, **kwargs)) or made[-1]
    for one in made:
        one.close()
