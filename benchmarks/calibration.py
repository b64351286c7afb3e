"""Calibrate a few layers of a shape, with random weights and text, and report memory after each. Linux only."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.checkpoint import write_checkpoint
from benchmarks.memory import memory
from benchmarks.shapes import WITH_MIXTRAL, scratch_folder
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system.errors import IngotError, report_errors

_WORDS = 40_000


def write_text(shape: str, folder: Path) -> Path:
    """And a tokenizer, in which each number is a token."""
    words = list(map(str, range(WITH_MIXTRAL[shape]["vocab_size"])))
    tokenizer = Tokenizer(models.WordLevel({word: int(word) for word in words}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / TOKENIZER_FILE))
    (path := folder / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=_WORDS)))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--shape", choices=WITH_MIXTRAL, default="7b", help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=3, help="default: %(default)s")
    options, others = parser.parse_known_args()  # The others are the export's.
    scratch_folder().mkdir(parents=True, exist_ok=True)
    with report_errors(), tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        write_checkpoint(options.shape, model := Path(scratch, "model"), options.layers)
        flags = [f"--model={model}", f"--artifacts={scratch}", f"--calibration={write_text(options.shape, model)}"]
        print("| Layer | Time | Peak resident memory so far |", "| --- " * 3 + "|", sep="\n")
        began, done, peak = time.perf_counter(), 0, 0
        with subprocess.Popen([sys.executable, "-m", "aot.export", *flags, *others], stdout=sys.stderr) as export:
            while export.poll() is None:
                with suppress(OSError):
                    peak = max(peak, memory(export.pid, "VmHWM"))
                if any(Path(scratch).glob(f"calibrations/*/codes.{done}.*")):
                    done += 1
                    print(f"| {done} | {time.perf_counter() - began:.0f} s | {peak / 1e9:.2f} GB |", flush=True)
                time.sleep(0.5)
        if export.returncode:
            raise IngotError("The export failed. Its own message is above.")
        print(f"| The whole export | {time.perf_counter() - began:.0f} s | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    main()
