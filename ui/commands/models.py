"""`ingot pull`, `list`, `show`, `rm` and `ps`: the models on this machine, by name."""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from aot import catalog
from aot.cache import names, pulled, store, upkeep
from aot.cache.names import NamedBuild
from runtime.format.builds import (
    REFRESH,
    add_export_options,
    check_options,
    chosen,
    export,
    flags,
    is_build,
)
from runtime.placement.choice import choose_build
from runtime.system import loaded
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError
from runtime.system.files import user_path
from ui.chat import devices, offers
from ui.commands import fit
from ui.commands.common import MODEL_HELP, add_command, add_device_option, build_options, export_options
from ui.terminal.output import print_table, show, tell

_UNITS = {"year": 365 * 86400, "month": 30 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}


def add_commands(commands: Any) -> None:
    pull = add_command(commands, "pull", _pull)
    pull.add_argument("source", metavar="MODEL", help=f"{MODEL_HELP}, or a name from `ollama list`")
    pull.add_argument("--name", metavar="NAME", help="what to call it (default: the model's own name)")
    add_device_option(pull, "what to build it for")
    pull.set_defaults(export_options=add_export_options(pull))
    listing = add_command(commands, "list", _list, has_json=True, aliases=["ls"])
    listing.add_argument("start", nargs="?", default="", metavar="PREFIX", help="only the names that start so")
    listing.add_argument("--all", action="store_true", help="also Ollama's models and those of the model map")
    describing = add_command(commands, "show", _show, has_json=True)
    describing.add_argument("name", metavar="MODEL", help=f"a build's name or folder, or one to pull: {MODEL_HELP}")
    describing.add_argument("--template", action="store_true", help="print only its chat template")
    removing = add_command(commands, "rm", _remove)
    removing.add_argument("names", nargs="+", metavar="NAME", help="as `ingot list` shows it")
    describing.set_defaults(export_options=add_export_options(describing))
    for each in (listing, removing, add_command(commands, "ps", _ps, has_json=True)):
        each.add_argument("--artifacts", type=Path, metavar="DIR", help="the cache of builds (also INGOT_ARTIFACTS)")


def _pull(options: argparse.Namespace) -> None:
    """Download and build a model, or bring one up to date."""
    artifacts, given = store.artifacts_folder(options.artifacts), build_options(options)
    model, meant = names.recipe(artifacts, options.source, given | {"artifacts": None})
    before = {each.folder: each for each in names.listed(artifacts) if not each.pulled_state}
    if is_build(model):
        folder, name = user_path(model).resolve(), options.name
        if name is None or folder.parent != artifacts / store.BUILDS:
            raise IngotError(
                f"{options.source} is a build whose source is not known, or is gone. Name a model to pull."
            )
        pulled.check_name(name, None)
        record = partial(pulled.add_bare, artifacts, folder=folder)
    else:
        row, own, typed = names.find_row(artifacts, model), chosen(meant), catalog.plain_name(options.source)
        if options.name is not None:
            pulled.check_name(options.name, row.hf_model_name)
        wanted = own | {"artifacts": artifacts}
        if "backend" in own and not options.device and "," not in own["backend"]:  # It may be for another machine.
            folder = export(model, [*flags(wanted), REFRESH])
        else:
            folder, _, remark = choose_build(model, options.device, wanted, refresh=True)
            if remark:
                tell(remark, faint=True)
        name = options.name or (typed if typed in pulled.read(artifacts) else names.usual_names(artifacts)[folder])
        record = partial(pulled.add, artifacts, folder=folder, model=model, options=own)
    if options.name and folder in before:  # It keeps the name that it was listed by.
        record(before[folder].name)
    record(name)
    tell(f"Ready. Try: ingot run {name}")
    show(name)


def _list(options: argparse.Namespace) -> None:
    """List the models that are here."""
    artifacts = store.artifacts_folder(options.artifacts)
    if options.artifacts and not artifacts.is_dir():
        raise IngotError(f"There is no folder {artifacts}. Check --artifacts.")
    here = [each for each in names.listed(artifacts) if each.name.lower().startswith(options.start.lower())]
    others = offers.unbuilt([each.name for each in here]) if options.all else []
    others = [each for each in others if each.name.lower().startswith(options.start.lower())]
    if options.json:
        available = {"available": [each._asdict() for each in others]} if options.all else {}
        print(json.dumps({"models": [*map(_summary, here)], **available}))
        return
    rows = [
        (
            each.name,
            each.manifest.weights_label,
            each.manifest.placement.backend,
            readable_size(each.manifest.size),
            _relative(each.build.made_at),
        )
        for each in here
    ]
    print_table([("NAME", "WEIGHTS", "BACKEND", "SIZE", "MODIFIED"), *rows])
    if others:
        print()
        print_table([("TO PULL", "FROM", "SIZE"), *((each.name, each.origin, each.remark) for each in others)])
    elif not (here or options.start):
        tell("There are none yet. `ingot list --all` shows some to pull.")


def _summary(model: NamedBuild) -> dict[str, Any]:
    manifest = model.manifest
    return {
        "name": model.name,
        "source": model.build.source,
        "weights": manifest.weights_label,
        "backend": manifest.placement.backend,
        "target": ",".join(each.target for each in manifest.shards),
        "size": manifest.size,
        "modified": int(model.build.made_at),
        "folder": str(model.folder),
    }


def _show(options: argparse.Namespace) -> None:
    """Describe a model, and say whether and where it fits this machine."""
    artifacts, given = store.artifacts_folder(options.artifacts), export_options(options)
    if placed := [name for name in ("backend", "target", "layers") if given[name]]:
        raise IngotError(f"`ingot show` tells where a model would be put. Leave --{placed[0]} out.")
    try:
        model = names.find(artifacts, options.name)
        check_options(model.folder, given)
    except IngotError as error:
        if is_build(options.name) or options.template:
            raise
        source, meant = names.recipe(artifacts, options.name, given)
        try:
            names.find_row(artifacts, source)
        except IngotError:
            raise error from None
        fields = fit.describe(source, dict(meant))
        return print(json.dumps(fields)) if options.json else _print_fields(fit.readable(fields))
    _show_build(model, options)


def _print_fields(fields: dict[str, Any]) -> None:
    print_table([(name.replace("_", " "), str(value)) for name, value in fields.items() if value])


def _show_build(model: NamedBuild, options: argparse.Namespace) -> None:
    from runtime.engine.grammars import Grammars
    from runtime.engine.prompts import Prompts
    from runtime.scheduler.sampling import Sampling

    manifest, text = model.manifest, model.manifest.text
    if options.template:
        if not text.chat_template:
            raise IngotError(f"{model.name} has no chat template. Pull it with --chat-template FILE.")
        return show(text.chat_template)
    manifest.verify(model.folder)
    prompts = Prompts.of_build(model.folder, manifest)
    bits = manifest.bits_per_weight
    sampling = Sampling().resolve(text.sampling)._asdict()
    fields: dict[str, Any] = _summary(model) | {
        "revision": manifest.revision,
        "parameters": round(8 * sum(manifest.parameters.values()) / bits) if bits else None,
        "bits_per_weight": bits,
        "layers": manifest.shape.layers,
        "context_length": manifest.max_tokens,
        "runs_on": devices.where(manifest),
        "capabilities": Grammars(prompts, model.name).capabilities(manifest),
        "sampling": {
            name: value for name, value in sampling.items() if name in ("temperature", "top_p", *text.sampling)
        },
        "system_prompt": text.system_prompt,
        "random_weights": manifest.random_weights,
    }
    if options.json:
        return print(json.dumps(fields | {"built": True, "chat_template": text.chat_template}))
    count = fields["parameters"]
    fields |= {
        "size": offers.built(model).remark,
        "modified": _relative(fields["modified"]),
        "parameters": count and (f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"),
        "capabilities": ", ".join(fields["capabilities"]),
        "sampling": ", ".join(f"{name} {value:g}" for name, value in fields["sampling"].items()),
    }
    fields["folder"] = fields.pop("folder")
    _print_fields(fields)


def _remove(options: argparse.Namespace) -> None:
    """Remove models. Their downloads and calibrations are kept."""
    artifacts = store.artifacts_folder(options.artifacts)
    models = {each.name: each for each in (names.find(artifacts, name) for name in options.names)}
    if foreign := [each.folder for each in models.values() if each.folder.parent != artifacts / store.BUILDS]:
        raise IngotError(f"{foreign[0]} is a folder of your own, outside the cache. Delete it as you would any other.")
    holders = {each.build: name for name, each in pulled.read(artifacts).items() if name not in models}
    for each in models.values():
        if each.build.name in holders and not each.pulled_state:
            raise IngotError(f"{each.name} is listed as {holders[each.build.name]}. Remove it by that name.")
    builds = {build.name: build for each in models.values() for build in (each.build, *each.older)}
    freed = upkeep.remove(artifacts, [each for name, each in builds.items() if name not in holders], False)
    for name, each in models.items():
        pulled.remove(artifacts, name)
        shared = holders.get(each.build.name)
        show(f"Removed {name}" + (f". Its build stays, as {shared}." if shared else ""))
    show(f"Freed {readable_size(freed)}.")
    for source in {each.build.source or "" for each in models.values() if each.manifest.revision}:
        if size := upkeep.size([store.download_folder(source) / "blobs"]):
            command = f"hf cache rm model/{source.partition(':')[0]}"
            show(f"The download, of {readable_size(size)}, is shared with other programs. `{command}` frees it.")


def _ps(options: argparse.Namespace) -> None:
    """List the models that your chats, servers and scripts have loaded."""
    by_folder = {str(each.folder): each.name for each in names.listed(store.artifacts_folder(options.artifacts))}
    models = [(by_folder.get(each.folder, each.model), each) for each in loaded.models()]
    if options.json:
        kept = ("size", "device", "context", "expires", "pid", "folder")
        print(
            json.dumps(
                {"models": [{"name": name} | {key: getattr(each, key) for key in kept} for name, each in models]}
            )
        )
        return
    rows = [("NAME", "SIZE", "DEVICE", "CONTEXT", "PID", "UNTIL")]
    for name, each in models:
        until = "its process ends" if each.expires is None else _relative(max(each.expires, time.time() + 1))
        rows.append((name, readable_size(each.size), each.device, str(each.context), str(each.pid), until))
    print_table(rows)


def _relative(moment: float) -> str:
    seconds = abs(moment - time.time())
    unit = next((name for name, length in _UNITS.items() if seconds >= length), "second")
    number = round(seconds / _UNITS[unit])
    return f"{number} {unit}{'s' * (number != 1)} {'from now' if moment > time.time() else 'ago'}"
