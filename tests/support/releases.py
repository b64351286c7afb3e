"""Runs the code of the last release, which the `released` fixture takes from git's history."""

import sys

from tests.conftest import run


def run_released(released, *arguments, env=None, **options):
    """Run Python with the release's packages in place of today's, and return its stdout."""
    result = run([sys.executable, "-P", *arguments], env={"PYTHONPATH": str(released)} | (env or {}), **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
