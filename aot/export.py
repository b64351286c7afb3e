"""Compile a Llama, Mistral or Qwen model to a build. The last line of stdout is the build's folder."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from aot import store
from aot.backends import check_target, choose_target
from aot.catalog import find_draft, find_row
from aot.config import read_config
from aot.progress import say
from aot.request import Request
from aot.sparse.thresholds import ThresholdsFile
from runtime.builds import REFUSE_ON_STDOUT, add_export_options
from runtime.errors import IngotError, reported
from runtime.manifest import WEIGHTS_FILES, Manifest


def export(request: Request) -> Path:
    if (folder := request.cached_folder()) and folder.exists():
        if manifest := _verified(folder):
            say(f"Using the cached build of {manifest.label}")
            return folder
        say(f"{folder} is damaged, so it is being made again.")
    check_target(request.target)
    # Each import waits until it is needed: torch takes seconds, which neither a cache hit nor a refusal should.
    from aot.draft.head import Head
    from aot.source import Source

    source = Source.open(request.row.hf_model_name)
    config = read_config(source.folder, source.name)
    if request.thresholds:
        request.thresholds.check(config, source.name)
    head = Head.open(request.draft, config) if request.draft else None
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning, torch's threads crawl if any core is in use.
    from aot.build import build

    with store.holding(request.artifacts):
        folder = request.build_folder(source.revision)
        store.obtain(folder, lambda entry: bool(_verified(entry)), partial(build, request, source, config, head))
        say(f"Built {Manifest.load(folder).label}")
    return folder


def _verified(folder: Path) -> Manifest | None:
    try:
        manifest = Manifest.load(folder)
        manifest.verify(folder)
    except IngotError:
        return None
    return manifest


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m aot.export", description=__doc__)
    parser.add_argument("--model", required=True, help="a row of model_map.yaml, a Hugging Face id, or a folder")
    add_export_options(parser)
    parser.add_argument(REFUSE_ON_STDOUT, action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(backend="cpu", quantization="int4", precision="f16", external_weights="irpa", tenants=0)
    options = parser.parse_args(arguments)
    with reported(sys.stdout if options.refuse_on_stdout else None):
        row, (target, remark) = find_row(options.model), choose_target(options.backend, options.target)
        if remark:
            say(remark)
        artifacts = store.artifacts_folder(options.artifacts)
        weights = (options.quantization, options.precision, bool(options.random_weights))
        draft = None if options.draft is None else find_draft(options.draft, row)
        kind = WEIGHTS_FILES[options.external_weights]
        thresholds = None if options.thresholds is None else ThresholdsFile.read(options.thresholds)
        print(export(Request(row, target, *weights, artifacts, kind, options.tenants, draft, thresholds)))


if __name__ == "__main__":
    main()
