"""`ingot delta`, and the options that give a command its tenants."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aot.progress import readable_size
from runtime.format.builds import is_build, whole_number
from runtime.format.layout import MOST_TENANTS
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json, user_path
from runtime.text.prompt_formats import find_format
from ui.commands.common import add_command, output_folder
from ui.terminal.output import print_table, printable

if TYPE_CHECKING:  # NumPy must not hold up `--help`, nor the search for a cached build.
    from runtime.format.delta import Description
    from runtime.format.delta_source import Offer

USUAL_STEPS = 64
_LISTED_FIELDS = ("path", "conv_template", "system_prompt")


def add_tenant_options(parser: argparse.ArgumentParser, can_pick: bool) -> None:
    add = parser.add_argument_group("fine-tunes").add_argument
    meaning = "load a tenant: a delta of ours, a BitDelta diff.pt or a LoRA adapter; repeatable"
    add("--delta", action="append", default=[], metavar="NAME=PATH", help=meaning)
    add("--supported-models", type=Path, metavar="FILE", help="load those of BitDelta's supported_models.json")
    if can_pick:
        add("--tenant", metavar="NAME", help="which one answers (default: the base)")


def settle(options: argparse.Namespace) -> None:
    """Sets `deltas`, and makes room for them in a model that is yet to be built. Plain faults are told first."""
    options.deltas = offers = _offers(options)
    if offers and options.model is None:
        raise IngotError("Tenants need their base. Name it, as in: ingot ui MODEL --delta NAME=PATH")
    if options.tenant is not None and options.tenant not in offers:
        advice = f"The tenants are {', '.join(offers)}." if offers else "Load it with --delta NAME=PATH."
        raise IngotError(f"There is no tenant {options.tenant!r}. {advice} Without --tenant, the base answers.")
    if (offers or options.delta_dir) and options.tenants is None and not is_build(options.model):
        options.tenants = MOST_TENANTS


def _offers(options: argparse.Namespace) -> dict[str, Offer]:
    if not (options.delta or options.supported_models):
        return {}
    from runtime.format.delta_source import Offer, locate

    found = read_supported_models(user_path(options.supported_models)) if options.supported_models else {}
    for each in options.delta:
        name, _, path = each.partition("=")
        if not (name and path):
            raise IngotError(f"--delta is {each!r}. Give a name for the tenant, as in --delta coder=path/to/delta.")
        if name in found:
            raise IngotError(f"Two tenants are named {name}. Rename one.")
        found[name] = Offer(path)
    for offer in found.values():
        locate(offer.path)
    return found


def read_supported_models(file: Path) -> dict[str, Offer]:
    """A relative path counts from the file's folder, or else from the current one, as the original's do."""
    from runtime.format.delta_source import Offer

    def placed(path: str) -> str:
        beside = file.parent / os.path.expanduser(path)
        return str(beside) if os.path.exists(beside) or not os.path.exists(path) else path

    found = {}
    for name, entry in read_json(file).items():
        if not (isinstance(entry, dict) and entry.get("path")):
            raise BadFile(f'{file}: {name} has no path. Give it as "{name}": {{"path": "path/to/diff.pt"}}.')
        for field, value in entry.items():
            if field not in _LISTED_FIELDS or not isinstance(value, str | None):
                raise BadFile(
                    f"{file}: {name} cannot have {field} = {value!r}. Give text for {', '.join(_LISTED_FIELDS)}."
                )
        tokenizer = placed(name) if os.path.isdir(placed(name)) else name if "/" in name else None
        found[name] = Offer(placed(entry["path"]), tokenizer, entry.get("conv_template"), entry.get("system_prompt"))
    if not found:
        raise IngotError(f"{file} lists no models. Add one, or leave out --supported-models.")
    return found


def add_commands(commands: Any) -> None:
    delta = commands.add_parser("delta", help="Make a fine-tune into a small delta, to serve as a tenant of its base.")
    actions = delta.add_subparsers(required=True, metavar="ACTION")
    create, importing = add_command(actions, "create", _create), add_command(actions, "import", _import)
    create.add_argument("--base", required=True, metavar="MODEL", help="the model that was tuned")
    create.add_argument("--finetune", required=True, metavar="MODEL", help="what it became")
    meaning = "the text to distil on; with auto, the fine-tune writes it (default: auto)"
    create.add_argument("--calibration", default="auto", metavar="TEXT_FILE|auto", help=meaning)
    meaning = "of distillation; 0 keeps the plain scales (default: %(default)s)"
    create.add_argument("--steps", type=whole_number(0, 100_000), default=USUAL_STEPS, metavar="N", help=meaning)
    importing.add_argument("path", metavar="PATH", help="a diff.pt or its folder, or a LoRA adapter's folder")
    importing.add_argument(
        "--base", metavar="MODEL", help="the model that you know was tuned (default: the one an adapter names)"
    )
    importing.add_argument("--tokenizer", metavar="MODEL", help="default: the one beside PATH, or else the base's")
    for each in (create, importing):
        each.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: the fine-tune's name, with .delta")
        each.add_argument("--force", action="store_true", help="replace a delta that is there")
        each.add_argument("--system", metavar="TEXT", help="the tenant's system prompt")
        meaning = "a prompt format, such as chatml or zephyr (default: the tokenizer's template)"
        each.add_argument("--conv-template", metavar="NAME", help=meaning)
        each.add_argument("--json", action="store_true", help="print one JSON object")


def _output(options: argparse.Namespace, source: str | Path) -> Path:
    if options.conv_template:
        find_format(options.conv_template)
    return output_folder(options.output, source, "delta")


def _finish(description: Description, options: argparse.Namespace, draft: Path) -> int:
    """Gives the delta's size."""
    replace(description, conv_template=options.conv_template, system_prompt=options.system).save(draft)
    return sum(each.stat().st_size for each in draft.iterdir())


def _create(options: argparse.Namespace) -> None:
    """Compress a fine-tune to one bit for each weight, and distil its scales."""
    output, text_file = (
        _output(options, options.finetune),
        None if options.calibration == "auto" else user_path(options.calibration),
    )
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As in an export.
    from aot.methods.delta.create import create
    from aot.methods.delta.writing import drafting

    with drafting(output, options.force) as draft:
        description, report = create(options.base, options.finetune, text_file, options.steps, draft)
        size = _finish(description, options, draft)
    if options.json:
        print(json.dumps({"folder": str(output), "size": size, **asdict(report)}))
        return
    divergences = {"base": report.base_kl, "plain delta": report.plain_kl, "distilled delta": report.distilled_kl}
    share = f"{size / report.finetune_size:.0%} of the fine-tune's {readable_size(report.finetune_size)}"
    print(f"Size: {readable_size(size)}, {share}\nMean KL to the fine-tune, on {report.tokens:,} held-out tokens:")
    print_table([("", name, f"{value:.4g}") for name, value in divergences.items() if value is not None])
    print(printable(str(output)))


def _import(options: argparse.Namespace) -> None:
    """Convert a BitDelta diff.pt or a LoRA adapter, and record its base."""
    from runtime.format.delta_source import locate

    output = _output(options, (file := locate(options.path)).parent)
    from aot.methods.delta.importing import import_delta
    from aot.methods.delta.writing import drafting

    with drafting(output, options.force) as draft:
        size = _finish(import_delta(file, options.base, options.tokenizer, draft), options, draft)
    summary = f"Size: {readable_size(size)}\n{output}"
    print(json.dumps({"folder": str(output), "size": size}) if options.json else printable(summary))
