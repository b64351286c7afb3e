"""What the `ingot` subcommands share."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.format.builds import whole_number
from runtime.system.files import user_path


def add_command(group: Any, name: str, run: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = group.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def port_from(lowest: int) -> Callable[[str], int]:
    return whole_number(lowest, 65535, "a port,")


def positive_number(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text, re.ASCII) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def output_folder(given: Path | None, source: str | Path, kind: str) -> Path:
    """By default, the source's name with the kind as its ending."""
    name = re.sub(r"[^\w.-]+", "_", os.path.basename(os.path.abspath(source)))
    return user_path(given or f"{name}.{kind}").resolve()


def export_options(options: argparse.Namespace) -> dict[str, Any]:
    return {action.dest: getattr(options, action.dest) for action in options.export_options}
