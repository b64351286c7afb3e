"""`ingot delta`, and the options that give a command its tenants."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.format.builds import is_build, whole_number
from runtime.format.layout import MAX_TENANTS
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json, user_path
from runtime.text.prompt_formats import find_format
from ui.commands.common import add_command, add_command_group, output_folder
from ui.terminal.output import print_table, show

if TYPE_CHECKING:  # NumPy must not hold up `--help`, nor the search for a cached build.
    from runtime.format.delta import DeltaMetadata
    from runtime.format.delta_source import DeltaSource

USUAL_STEPS = 64
_LISTED_FIELDS = ("path", "conv_template", "system_prompt")


def add_tenant_options(parser: argparse.ArgumentParser, can_pick: bool) -> None:
    add = parser.add_argument_group("fine-tunes").add_argument
    help_text = "load a tenant: a delta of ours, a BitDelta diff.pt or a LoRA adapter; repeatable"
    add("--delta", action="append", default=[], metavar="NAME=PATH", help=help_text)
    add("--supported-models", type=Path, metavar="FILE", help="load those of BitDelta's supported_models.json")
    if can_pick:
        add("--tenant", metavar="NAME", help="which one answers (default: the base)")


def resolve_options(options: argparse.Namespace) -> None:
    """Set `options.deltas`, and make room for them in a model yet to be built. Plain mistakes are refused now."""
    options.deltas = sources = _delta_sources(options)
    if sources and options.model is None:
        raise IngotError("Tenants need their base. Name it, as in: ingot ui MODEL --delta NAME=PATH")
    if options.tenant is not None and options.tenant not in sources:
        advice = f"The tenants are {', '.join(sources)}." if sources else "Load it with --delta NAME=PATH."
        raise IngotError(f"There is no tenant {options.tenant!r}. {advice} Without --tenant, the base answers.")
    if options.model and (sources or options.delta_dir) and options.tenants is None and not is_build(options.model):
        options.tenants = MAX_TENANTS


def _delta_sources(options: argparse.Namespace) -> dict[str, DeltaSource]:
    if not (options.delta or options.supported_models):
        return {}
    from runtime.format.delta_source import DeltaSource, locate

    found = read_supported_models(user_path(options.supported_models)) if options.supported_models else {}
    for each in options.delta:
        name, _, path = each.partition("=")
        if not (name and path):
            raise IngotError(f"--delta is {each!r}. Give a name for the tenant, as in --delta coder=path/to/delta.")
        if name in found:
            raise IngotError(f"Two tenants are named {name}. Rename one.")
        found[name] = DeltaSource(path)
    for source in found.values():
        locate(source.path)
    return found


def read_supported_models(file: Path) -> dict[str, DeltaSource]:
    """Read BitDelta's list. A relative path counts from the file's folder, or else, as there, from the current one."""
    from runtime.format.delta_source import DeltaSource

    def resolve(path: str) -> str:
        beside = file.parent / os.path.expanduser(path)
        return str(beside) if os.path.exists(beside) or not os.path.exists(path) else path

    found = {}
    for name, entry in read_json(file).items():
        if not (isinstance(entry, dict) and entry.get("path")):
            raise BadFile(f'{file}: {name} has no path. Give it as "{name}": {{"path": "path/to/diff.pt"}}.')
        for field, value in entry.items():
            if field not in _LISTED_FIELDS or not isinstance(value, str | None):
                advice = f"Give text for {', '.join(_LISTED_FIELDS)}."
                raise BadFile(f"{file}: {name} cannot have {field} = {value!r}. {advice}")
        tokenizer = resolve(name) if os.path.isdir(resolve(name)) else name if "/" in name else None
        path = resolve(entry["path"])
        found[name] = DeltaSource(path, tokenizer, entry.get("conv_template"), entry.get("system_prompt"))
    if not found:
        raise IngotError(f"{file} lists no models. Add one, or leave out --supported-models.")
    return found


def add_commands(commands: Any) -> None:
    help_text = "Make a fine-tune into a small delta, to serve as a tenant of its base."
    actions = add_command_group(commands, "delta", help_text)
    create = add_command(actions, "create", _create, has_json=True)
    importing = add_command(actions, "import", _import, has_json=True)
    create.add_argument("--base", required=True, metavar="MODEL", help="the model that was tuned")
    create.add_argument("--finetune", required=True, metavar="MODEL", help="what it became")
    help_text = "the text to distil on; with auto, the fine-tune writes it (default: auto)"
    create.add_argument("--calibration", default="auto", metavar="TEXT_FILE|auto", help=help_text)
    help_text = "of distillation; 0 keeps the plain scales (default: %(default)s)"
    create.add_argument("--steps", type=whole_number(0, 100_000), default=USUAL_STEPS, metavar="N", help=help_text)
    importing.add_argument("path", metavar="PATH", help="a diff.pt or its folder, or a LoRA adapter's folder")
    help_text = "the model that you know was tuned (default: the one an adapter names)"
    importing.add_argument("--base", metavar="MODEL", help=help_text)
    importing.add_argument("--tokenizer", metavar="MODEL", help="default: the one beside PATH, or else the base's")
    for each in (create, importing):
        each.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: the fine-tune's name, with .delta")
        each.add_argument("--force", action="store_true", help="replace a delta that is there")
        each.add_argument("--system", metavar="TEXT", help="the tenant's system prompt")
        help_text = "a prompt format, such as chatml or zephyr (default: the tokenizer's template)"
        each.add_argument("--conv-template", metavar="NAME", help=help_text)


def _output(options: argparse.Namespace, source: str | Path) -> Path:
    if options.conv_template:
        find_format(options.conv_template)
    return output_folder(options.output, source, "delta")


def _finish(description: DeltaMetadata, options: argparse.Namespace, partial: Path) -> int:
    """Save the delta's description, and return the size of its folder."""
    replace(description, conv_template=options.conv_template, system_prompt=options.system).save(partial)
    return sum(each.stat().st_size for each in partial.iterdir())


def _create(options: argparse.Namespace) -> None:
    """Compress a fine-tune to one bit for each weight, and distil its scales."""
    output = _output(options, options.finetune)
    text_file = None if options.calibration == "auto" else user_path(options.calibration)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As in an export.
    from aot.methods.delta.create import create
    from aot.methods.delta.writing import delta_dir

    with delta_dir(output, options.force) as partial:
        description, report = create(options.base, options.finetune, text_file, options.steps, partial)
        size = _finish(description, options, partial)
    if options.json:
        print(json.dumps({"folder": str(output), "size": size, **asdict(report)}))
        return
    divergences = {"base": report.base_kl, "plain delta": report.plain_kl, "distilled delta": report.distilled_kl}
    share = f"{size / report.finetune_size:.0%} of the fine-tune's {readable_size(report.finetune_size)}"
    print(f"Size: {readable_size(size)}, {share}\nMean KL to the fine-tune, on {report.tokens:,} held-out tokens:")
    print_table([("", name, f"{value:.4g}") for name, value in divergences.items() if value is not None])
    show(output)


def _import(options: argparse.Namespace) -> None:
    """Convert a BitDelta diff.pt or a LoRA adapter, and record its base."""
    from runtime.format.delta_source import locate

    file = locate(options.path)
    output = _output(options, file.parent)
    from aot.methods.delta.importing import import_delta
    from aot.methods.delta.writing import delta_dir

    with delta_dir(output, options.force) as partial:
        size = _finish(import_delta(file, options.base, options.tokenizer, partial), options, partial)
    summary = f"Size: {readable_size(size)}\n{output}"
    show(json.dumps({"folder": str(output), "size": size}) if options.json else summary)
