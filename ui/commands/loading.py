"""What the commands that run a model share: their options, and loading the model."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import runtime
from aot.cache import names
from aot.cache.store import artifacts_folder
from runtime.format.builds import add_export_options, is_build
from runtime.format.manifest import Manifest
from runtime.placement.choice import Choice
from runtime.scheduler.limits import MIN_WINDOW, Window
from ui.commands import deltas, drafts
from ui.commands.common import MODEL_HELP, add_command, add_device_option, choose_build, count, export_options
from ui.terminal import output

if TYPE_CHECKING:
    from ui.chat.models import ModelPool

DEFAULT_MODEL = "smollm2_360m"


def _window(text: str) -> Window:
    if text in ("auto", "off"):
        return "auto" if text == "auto" else None
    if not text.isdecimal() or int(text) < MIN_WINDOW:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, off or a whole number of at least {MIN_WINDOW}")
    return int(text)


def add_window(parser: argparse.ArgumentParser, default: str) -> None:
    help_text = f"evict old tokens to keep N; auto is the model's context, as memory allows (default: {default})"
    parser.add_argument("--window", type=_window, default=default, metavar="N|auto|off", help=help_text)


def add_model_command(
    commands: Any, name: str, run: Any, default: str | None = None, has_json: bool = False
) -> argparse.ArgumentParser:
    """Add a subcommand that runs a MODEL, with the options for building and loading it."""
    parser = add_command(commands, name, run, has_json)
    add = parser.add_argument
    if default:
        add("model", metavar="MODEL", nargs="?", default=default, help=f"{MODEL_HELP} (default: {default})")
    else:
        add("model", metavar="MODEL", help=MODEL_HELP)
    add_device_option(parser, "where it runs")
    add("--threads", type=count, metavar="N", help="at most this many (default: one per core)")
    help_text = "tokens cached (default: up to four contexts or windows, as far as memory allows)"
    add("--cache-slots", type=count, metavar="N", help=help_text)
    deltas.add_tenant_options(parser, can_pick=name != "serve")
    drafts.add_speculation_options(parser, "off" if name == "bench" else "auto")
    parser.set_defaults(window=None, tenant=None, delta_dir=None, export_options=add_export_options(parser))
    return parser


def _engine_options(options: argparse.Namespace, **changes: Any) -> dict[str, Any]:
    wanted = ("device", "threads", "cache_slots", "window", "deltas", "speculation")
    return {name: getattr(options, name) for name in wanted} | changes


def _build(options: argparse.Namespace) -> Choice:
    with ThreadPoolExecutor(1) as background:  # Importing the engine takes as long as finding a cached build.
        background.submit(lambda: runtime.Engine)
        return choose_build(options, options.model, export_options(options))


def engine(options: argparse.Namespace) -> runtime.Engine:
    folder, device, _ = _build(options)
    loaded = runtime.Engine(folder, **_engine_options(options, device=device))
    if loaded.manifest.random_weights and is_build(options.model):
        output.tell(loaded.manifest.label)
    return loaded


def model_pool(options: argparse.Namespace, recent: Sequence[str] = ()) -> ModelPool:
    """Return the pool that a chat picks from, with the model loaded if one is named.

    If none is, the first of the `recent` ones that is still built is picked.
    """
    found = None if options.model is None else _build(options)
    from ui.chat.models import ModelPool

    if found and options.device:  # A chat would move to the build's own device without a word.
        Manifest.load(found.folder).find_devices(options.device)
    name = options.given_model or next((each for each in recent if _is_built(each, options)), DEFAULT_MODEL)
    models = ModelPool(name, export_options(options), _engine_options(options), options.tenant)
    if found:
        models.note_devices(models.first, found)
        output.tell(str(models.load(models.first, found.folder).limits), faint=True)
    return models


def _is_built(model: str, options: argparse.Namespace) -> bool:
    try:
        return bool(names.devices_for(names.find(artifacts_folder(options.artifacts), model).manifest))
    except runtime.IngotError:
        return False
