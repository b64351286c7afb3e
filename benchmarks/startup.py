"""Time `ingot generate` on a cached build, offline, from the start of the process to its first token."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from runtime import IngotError
from runtime.format.builds import export
from runtime.system.errors import report_errors
from ui.commands.loading import DEFAULT_MODEL


def first_token_seconds(model: str) -> float:
    command = [sys.executable, "-m", "ui.cli", "generate", model, "Name three rivers.", "--max-tokens=4", "--seed=0"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        if not (process.stdout and process.stdout.read(1)):
            raise IngotError("`ingot generate` printed nothing. Its own message is above.")
        seconds = time.perf_counter() - began
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        export(options.model)
        times = [first_token_seconds(options.model) for _ in range(9)]
        print(f"first token after {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
