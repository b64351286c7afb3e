"""`ingot draft`, and the options that say how a command speculates."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import runtime
from runtime.format.builds import is_build, whole_number
from runtime.scheduler.speculation.settings import MEASURED, METHODS, Speculation
from runtime.system.files import user_path
from ui.commands import writer
from ui.commands.common import add_command, output_folder, positive_number
from ui.terminal.output import printable, tell

USUAL_MINUTES, USUAL_VOCABULARY = 90, 8192


def add_speculation_options(parser: argparse.ArgumentParser, default: str) -> None:
    add, usual = parser.add_argument_group("speculation, which changes no token").add_argument, Speculation()
    meaning = "guess by copying, with the build's --draft head, or with auto both (default: %(default)s)"
    add("--speculate", choices=METHODS, default=default, help=meaning)
    for flag, value, meaning in [
        ("--total-token", usual.total_token, f"tokens checked in a step; {MEASURED} chooses by measurement"),
        ("--draft-depth", usual.depth, "levels that a head adds below its first"),
        ("--draft-top-k", usual.top_k, "a head's guesses after each token"),
    ]:
        add(flag, type=int, default=value, metavar="N", help=f"{meaning} (default: %(default)s)")


def settle(options: argparse.Namespace) -> None:
    """Sets `speculation`. A model that is to use a head and is given none gets its published one."""
    sizes = dict(total_token=options.total_token, depth=options.draft_depth, top_k=options.draft_top_k)
    options.speculation = Speculation(method=options.speculate, **sizes)
    if options.speculate == "eagle" and options.draft is None and not is_build(options.model or ""):
        options.draft = "auto"


def add_commands(commands: Any) -> None:
    draft = commands.add_parser("draft", help="Make an EAGLE head, with which a model gives the same replies sooner.")
    train = add_command(draft.add_subparsers(required=True, metavar="ACTION"), "train", _train)
    add = train.add_argument
    add("model", metavar="MODEL", help="a row of model_map.yaml, a Hugging Face id, or a checkpoint's folder")
    add("-o", "--output", type=Path, metavar="DIR", help="default: the model's name, with .draft")
    meaning = "for writing text and learning from it, over all runs (default: %(default)s)"
    add("--minutes", type=positive_number, default=USUAL_MINUTES, metavar="N", help=meaning)
    add("--text", type=Path, metavar="FILE", help="plain text, or chats as .jsonl or .json (default: the model's own)")
    meaning = "it guesses only the N commonest tokens; 0 is all (default: %(default)s)"
    add("--vocabulary", type=whole_number(0, 2**24), default=USUAL_VOCABULARY, metavar="N", help=meaning)
    writer.add_options(train)
    add("--force", action="store_true", help="replace a head, or another unfinished run, that is there")
    add("--json", action="store_true", help="print one JSON object")


def _train(options: argparse.Namespace) -> None:
    """Train a head. If it is interrupted, the same command goes on from there."""
    from aot.methods.draft.texts import read_training_text
    from aot.methods.draft.workshop import check_place

    output = output_folder(options.output, options.model, "draft")
    check_place(output, options.force)
    text = read_training_text(user_path(options.text)) if options.text else None
    from aot.calibration.generation import LONGEST, STREAMS
    from aot.checkpoint.origin import Opened
    from aot.methods.draft.training import train

    def open_engine() -> runtime.Engine:
        build = writer.build(options)
        return runtime.Engine(
            build, device=options.device, threads=options.threads, cache_slots=STREAMS * LONGEST, window="auto"
        )

    writer.limit_torch(options)
    model = Opened(options.model)
    try:
        report = train(model, open_engine, text, options.minutes * 60, options.vocabulary, output, options.force)
    except KeyboardInterrupt:
        tell("Stopped. Run the same command to go on.")
        raise
    if options.json:
        print(json.dumps({"folder": str(output), **asdict(report)}))
        return
    print(f"Learnt from {report.text_tokens:,} tokens, in {report.passes:.1f} passes.")
    print(
        f"Acceptance on {report.held_out_tokens:,} held-out tokens: {report.acceptance:.1%} of first guesses,", end=""
    )
    print(f" and {report.deeper_acceptance:.1%} of those after a right one.\n{printable(str(output))}")
