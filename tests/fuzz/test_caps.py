"""The caps that the fuzzers rely on."""

import faulthandler
import os
import signal
import time
from contextlib import suppress

import pytest

from tests.support.fuzzing import MOST_MEMORY, Capped


def crash():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def fill_quietly():
    with suppress(MemoryError):
        return len(b"x" * (MOST_MEMORY + 2**26))


@pytest.mark.parametrize(
    ("work", "seconds", "said"),
    [
        (lambda: sum(range(2**60)), 0.05, "cap on time"),  # One call of native code.
        (lambda: time.sleep(60), 0.02, "cap on time"),
        (lambda: bytearray(4 * MOST_MEMORY), 10, "MemoryError"),
        (fill_quietly, 10, "cap on memory"),
        (crash, 10, "crashed with status -11"),
    ],
)
def test_the_caps_catch(work, seconds, said):
    with Capped(work, seconds) as run, pytest.raises(AssertionError, match=said):
        run()
