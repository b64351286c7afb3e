"""Rewrites of IREE 3.14's intermediate MLIR, for what no flag of it does."""

import re
from collections.abc import Callable, Sequence

_INDIRECT = "--iree-hal-force-indirect-command-buffers"
FAST_STEP_FLAGS = (_INDIRECT, "--iree-torch-externalize-transients")


def needed(flags: Sequence[str]) -> list[tuple[str, Callable[[str], str]]]:
    """Return the rewrites for these flags in order, each after the compiler's phase that it follows."""
    return []
