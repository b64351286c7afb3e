"""Converts a BitDelta file or a LoRA adapter for the runtime, which cannot import torch. Users run `ingot delta`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from runtime.builds import REFUSE_ON_STDOUT
from runtime.errors import reported


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m aot.delta", description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="an empty folder")
    parser.add_argument("--build", type=Path, required=True, help="the base's, for its tokenizer")
    parser.add_argument("--tokenizer", metavar="MODEL", help="for a source that has none beside it")
    parser.add_argument(REFUSE_ON_STDOUT, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with reported(sys.stdout if options.refuse_on_stdout else None):
        from aot.delta.importing import listed_tokenizer, local_fingerprint, write_foreign
        from aot.delta.tokenizing import write_text

        description = write_foreign(options.source, options.output)
        text = write_text(*listed_tokenizer(options.source, options.tokenizer), options.build, options.output)
        replace(description, base_fingerprint=local_fingerprint(description.base_name), text=text).save(options.output)


if __name__ == "__main__":
    main()
