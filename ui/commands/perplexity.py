"""`ingot perplexity`: compares a build with the float model on a text."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import runtime
from aot.cache.upkeep import CachedBuild
from runtime import IngotError
from runtime.format.builds import is_build, whole_number
from runtime.format.manifest import Manifest
from runtime.system.files import user_path
from ui.commands.common import limit_torch
from ui.terminal.output import show


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT_FILE", help="plain text that the build was not calibrated on")
    add("--reference", metavar="MODEL", help="the float model (default: the one that the build was made from)")
    add("--chunks", type=whole_number(1, 1024), default=8, metavar="N", help="at most (default: %(default)s)")
    add("--context", type=whole_number(8, 4096), default=512, metavar="N", help="tokens in each (default: %(default)s)")


def run(options: argparse.Namespace, load: Callable[[], "runtime.Engine"]) -> None:
    if not (text := user_path(options.text)).is_file():
        raise IngotError(f"There is no file {text}. Give a text file after the model.")
    if options.random_weights or options.tenant:
        raise IngotError("Random weights and tenants have no float model to compare with. Name a model of its own.")
    name = options.reference or _source(options.model, is_named=options.model != options.given_model)
    from aot.calibration import fidelity
    from aot.checkpoint.source_model import SourceModel

    limit_torch(options)
    reference = SourceModel(name)
    engine = load()
    manifest = engine.manifest
    if reference.spec.vocab_size != manifest.shape.vocab_size:
        raise IngotError(
            f"{name} has {reference.spec.vocab_size} tokens in its vocabulary, and the build"
            f" {manifest.shape.vocab_size}. Give --reference the model that it was made from."
        )
    chunks = fidelity.read_chunks(text, engine, options.chunks, min(options.context, engine.limits.per_sequence))
    found = fidelity.measure(engine, reference, chunks, text)
    if options.json:
        fields = {"build": manifest.label, "bits_per_weight": manifest.bits_per_weight, "reference": name}
        print(json.dumps(fields | {"reference_is_quantized": reference.is_quantized} | asdict(found)))
        return
    show(f"{manifest.label}\nagainst {name} in f32, on {found.tokens:,} tokens of {text.name}:")
    print(f"  bits per weight        {manifest.bits_per_weight or 0:.2f}")
    print(f"  perplexity             {found.perplexity:.2f}, against {found.float_perplexity:.2f}")
    print(f"  mean KL                {found.kl:.3g} +- {found.kl_error:.1g}")
    print(f"  same likeliest token   {found.top_1_agreement:.1%}")
    if reference.is_quantized:
        print("The reference is itself quantized. Give --reference the original model to see what that cost.")


def _source(model: str, is_named: bool) -> str:
    if not is_build(model):
        return model
    manifest = Manifest.load(folder := user_path(model).resolve())
    if not ((manifest.revision or is_named) and (source := CachedBuild(folder, manifest).source)):
        raise IngotError(f"This build does not record where {manifest.model} is. Give its path with --reference.")
    return source
