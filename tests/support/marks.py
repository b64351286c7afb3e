"""Marks some of a test's cases as slow, where the others already reach the same code."""

import pytest


def with_slow(cases, *slow):
    """Return the cases for `parametrize`. A tuple is the values of several arguments."""
    assert set(slow) <= set(cases)
    values = (each if isinstance(each, tuple) else (each,) for each in cases)
    return [
        pytest.param(*own, marks=[pytest.mark.slow] * (each in slow)) for each, own in zip(cases, values, strict=True)
    ]
