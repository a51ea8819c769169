"""Divides a test's cases between `make test` and `make test-slow`."""

import pytest


def slow_after(count, values):
    """Return `values` for `parametrize`, with all but the first `count` marked as slow."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (at >= count)) for at, value in enumerate(values)]
