"""Sharing a test's cases between `make test` and `make test-slow`."""

import pytest


def slow_but(cases, *quick):
    """Parameters for all the cases, each of which is slow unless it is among the quick."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
