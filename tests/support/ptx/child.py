"""Commands for Python processes that have an emulated CUDA device. The process that starts one does not get it."""

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu import cuda_stand_in

LIBRARY = "INGOT_TEST_CUDA_STAND_IN"  # The variable that tells a child where the compiled stand-in is.
_HERE = Path(__file__).resolve().parent


@cache
def _compiled():
    """Return the library, and its folder, which lasts while the cache holds it."""
    folder = TemporaryDirectory(prefix="cuda-stand-in-")
    return cuda_stand_in.build(Path(folder.name)), folder


def python(*arguments):
    """Return the command for `python *arguments`. Any Python process that it starts has the device too."""
    if not shutil.which("cc"):
        import pytest  # A child imports this module, and should not pay for it.

        pytest.skip("not run: the emulated CUDA device needs a C compiler, `cc`")
    paths = [_HERE / "startup", _HERE.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = [f"PYTHONPATH={os.pathsep.join(map(str, paths))}", f"{LIBRARY}={_compiled()[0]}"]
    return ["env", *variables, sys.executable, *map(str, arguments)]


def run_module():
    """Return a command that stands for `iree-run-module`."""
    return python("-m", "tests.support.ptx.run_module")
