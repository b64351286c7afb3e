"""Converts a BitDelta file or a LoRA adapter for the runtime, which cannot import torch. Users run `ingot delta`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from runtime.format.builds import REFUSE_ON_STDOUT
from runtime.format.manifest import Manifest
from runtime.system.errors import report_errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m aot.methods.delta", description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="an empty folder")
    parser.add_argument("--build", type=Path, required=True, help="the base's, for its tokenizer")
    parser.add_argument("--tokenizer", metavar="MODEL", help="for a source that has none beside it")
    parser.add_argument(REFUSE_ON_STDOUT, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with report_errors(sys.stdout if options.refuse_on_stdout else None):
        from aot.methods.delta import importing

        source, output = options.source, options.output
        base = Manifest.load(options.build).base
        assert base
        description = importing.tied_to_named_folder(importing.write_foreign(source, output, lambda: base.spec), source)
        tokenizer = importing.listed_tokenizer(source, options.tokenizer)
        text = importing.write_foreign_text(source, tokenizer, options.build, output)
        replace(description, text=text).save(output)


if __name__ == "__main__":
    main()
