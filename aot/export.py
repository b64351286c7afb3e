"""Compile a Llama or Mistral model to a build. The last line of stdout is the build's folder."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from aot.backends import choose_target
from aot.catalog import find_row
from aot.config import read_config
from aot.request import Request
from aot.store import artifacts_folder
from runtime.builds import add_export_options
from runtime.errors import IngotError, reported
from runtime.manifest import Manifest


def export(request: Request) -> Path:
    folder = request.build_folder
    with suppress(IngotError):
        print(f"Using the cached build of {Manifest.load(folder).label}", file=sys.stderr)
        return folder
    damaged = folder.exists()
    # Each import waits until it is needed: torch takes seconds, which neither a cache hit nor a refusal should.
    from aot.source import Source

    source = Source.open(request.row.hf_model_name)
    config = read_config(source.folder, source.name)
    from aot.build import build

    build(request, source, config, folder, afresh=damaged)
    print(f"Built {Manifest.load(folder).label}", file=sys.stderr)
    return folder


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m aot.export", description=__doc__)
    parser.add_argument("--model", required=True, help="a row of model_map.yaml, a Hugging Face id, or a folder")
    add_export_options(parser)
    parser.set_defaults(backend="cpu", quantization="int4", precision="f16", random_weights=False)
    options = parser.parse_args(arguments)
    with reported():
        request = Request(
            row=find_row(options.model),
            backend=options.backend,
            target=choose_target(options.backend, options.target),
            quantization=options.quantization,
            precision=options.precision,
            random_weights=options.random_weights,
            artifacts=artifacts_folder(options.artifacts),
        )
        print(export(request))


if __name__ == "__main__":
    main()
