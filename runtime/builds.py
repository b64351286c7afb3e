"""From a model's name to its build. The builder runs as a child process, so this one never loads torch."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from runtime.errors import IngotError
from runtime.hardware import DRIVERS
from runtime.manifest import MANIFEST_FILE, MODULE_FILE


def add_export_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """The options that `python -m aot.export` and every `ingot` command share. Each is None unless given."""
    add = parser.add_argument_group("export options").add_argument
    return [
        add("--backend", choices=DRIVERS, help="default: cpu"),
        add("--target", help="what to build for, such as aarch64, sm_80 or gfx1100 (default: what is here)"),
        add("--quantization", choices=["int4", "int8", "none"], help="default: int4"),
        add("--precision", choices=["f16", "f32"], help="type of the KV cache and unquantized weights (default: f16)"),
        add("--random-weights", action="store_true", default=None, help="for benchmarks: needs only config.json"),
        add("--artifacts", type=Path, metavar="DIR", help="the cache of builds (also INGOT_ARTIFACTS)"),
    ]


class ExportError(IngotError):
    """The builder refused, and has already said why on stderr."""


def is_build(model: str) -> bool:
    """Even one that has lost its manifest, so that the error names that."""
    return any(os.path.isfile(os.path.join(os.path.expanduser(model), name)) for name in (MANIFEST_FILE, MODULE_FILE))


def export(model: str, options: Sequence[str] = ()) -> Path:
    """The build's folder, made first if it is not in the cache."""
    # -P keeps the user's folder off the child's import path; it gets this copy of Ingot instead.
    search = [str(Path(__file__).resolve().parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-P", "-m", "aot.export", f"--model={model}", *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment)
    if child.returncode < 0:
        raise IngotError(f"The export was killed by signal {-child.returncode}. Is there enough free memory?")
    if child.returncode:
        raise ExportError(f"The export of {model} failed.")
    return Path(os.fsdecode(child.stdout.splitlines()[-1]))
