"""`ingot draft`, and the options that say how a command speculates."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import runtime
from runtime.format.builds import is_build, whole_number
from runtime.scheduler.speculation.settings import ADAPTIVE, METHODS, Speculation
from runtime.system.files import user_path
from ui.commands import common
from ui.terminal.output import show, tell

USUAL_MINUTES, USUAL_VOCABULARY = 90, 8192


def add_speculation_options(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument_group("speculation, which changes no token").add_argument
    usual = Speculation()
    help_text = "draft by n-gram lookup, with the build's --draft (eagle), or with auto both (default: %(default)s)"
    add("--speculate", choices=METHODS, default=default, help=help_text)
    for flag, value, help_text in [
        ("--total-token", usual.total_token, f"tokens checked in a step; {ADAPTIVE} chooses by measurement"),
        ("--draft-depth", usual.depth, "levels that the --draft adds below its first"),
        ("--draft-top-k", usual.top_k, "its tokens after each token"),
    ]:
        add(flag, type=int, default=value, metavar="N", help=f"{help_text} (default: %(default)s)")


def resolve_options(options: argparse.Namespace) -> None:
    """Set `options.speculation`. A model that is to use a head and is given none gets its published one."""
    sizes = dict(total_token=options.total_token, depth=options.draft_depth, top_k=options.draft_top_k)
    options.speculation = Speculation(method=options.speculate, **sizes)
    if options.speculate == "eagle" and options.draft is None and not is_build(options.model or ""):
        options.draft = "auto"


def add_commands(commands: Any) -> None:
    help_text = "Make an EAGLE head, with which a model gives the same replies sooner."
    train = common.add_command(common.add_command_group(commands, "draft", help_text), "train", _train, has_json=True)
    add = train.add_argument
    add("model", metavar="MODEL", help=common.CHECKPOINT_HELP)
    add("-o", "--output", type=Path, metavar="DIR", help="default: the model's name, with .draft")
    help_text = "for writing text and learning from it, over all runs (default: %(default)s)"
    add("--minutes", type=common.positive_number, default=USUAL_MINUTES, metavar="N", help=help_text)
    add("--text", type=Path, metavar="FILE", help="plain text, or chats as .jsonl or .json (default: the model's own)")
    help_text = "it drafts only the N commonest tokens; 0 is all (default: %(default)s)"
    add("--vocabulary", type=whole_number(0, 2**24), default=USUAL_VOCABULARY, metavar="N", help=help_text)
    common.add_writer_options(train)
    add("--force", action="store_true", help="replace a head, or another unfinished run, that is there")


def _train(options: argparse.Namespace) -> None:
    """Train a head. If it is interrupted, the same command goes on from there."""
    from aot.methods.draft.texts import read_training_text
    from aot.methods.draft.training_dir import PLAN_FILE, WORK_FOLDER, check_place

    output = common.output_folder(options.output, options.model, "draft")
    check_place(output, options.force)
    text = read_training_text(user_path(options.text), output / WORK_FOLDER / PLAN_FILE) if options.text else None
    from aot.calibration.generation import MAX_SEQS, MAX_TOKENS
    from aot.checkpoint.source_model import SourceModel
    from aot.methods.draft.training import train

    def open_engine() -> runtime.Engine:
        folder, device, _ = common.writer_build(options)
        where = {"device": device, "threads": options.threads}
        return runtime.Engine(folder, cache_slots=MAX_SEQS * MAX_TOKENS, window="auto", **where)

    common.limit_torch(options)
    model = SourceModel(options.model)
    try:
        report = train(model, open_engine, text, options.minutes * 60, options.vocabulary, output, options.force)
    except KeyboardInterrupt:
        tell("Stopped. Run the same command to go on.")
        raise
    if options.json:
        print(json.dumps({"folder": str(output), **asdict(report)}))
        return
    print(f"Learnt from {report.text_tokens:,} tokens, in {report.passes:.1f} passes.")
    rates = f"{report.acceptance:.1%} of first draft tokens, and {report.deeper_acceptance:.1%}"
    show(f"Acceptance on {report.held_out_tokens:,} held-out tokens: {rates} of those after a right one.\n{output}")
