"""The plugin behind `make check`, which leaves out every test that would compile a module.

Nothing lists those tests: one is skipped at the moment it begins to trace a model or starts a program of this Python
environment. That covers the compiler, Ray, pip, and `ingot` itself, which might compile where we cannot see it.
"""

import os
import sys

import pytest
import torch


def _skip(*_, **__):
    pytest.skip("it compiles or starts a program, so only `make test` runs it")


def _watch_processes(event, arguments):
    if event == "os.forkpty" or (event == "subprocess.Popen" and os.fsdecode(arguments[0]).startswith(sys.prefix)):
        _skip()


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that need the network or a browser, which cannot be stopped half way."""
    left_out = [item for item in items if item.get_closest_marker("download") or "browser" in item.fixturenames]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    torch.export.export = _skip
    sys.addaudithook(_watch_processes)
