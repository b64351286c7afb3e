"""What the commands that run a model share: their options, and loading the model."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import runtime
from aot.cache import names
from aot.cache.store import artifacts_folder
from runtime.format.builds import add_export_options, find_build, is_build
from runtime.format.manifest import Manifest
from runtime.scheduler.limits import MIN_WINDOW, Window
from runtime.system.hardware import find_device
from ui.commands import deltas, drafts
from ui.commands.common import MODEL_HELP, add_command, count, export_options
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
    add("--device", help="such as cpu, vulkan or cuda://1 (default: the backend's best)")
    add("--threads", type=count, metavar="N", help="at most this many (default: one per core)")
    help_text = "tokens cached (default: up to four contexts or windows, as far as memory allows)"
    add("--cache-slots", type=count, metavar="N", help=help_text)
    deltas.add_tenant_options(parser, can_pick=name != "serve")
    drafts.add_speculation_options(parser, "off" if name == "bench" else "auto")
    parser.set_defaults(window=None, tenant=None, delta_dir=None, export_options=add_export_options(parser))
    return parser


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    wanted = ("device", "threads", "cache_slots", "window", "deltas", "speculation")
    return {name: getattr(options, name) for name in wanted}


def _build(options: argparse.Namespace) -> Path:
    with ThreadPoolExecutor(1) as background:  # Importing the engine takes as long as finding a cached build.
        background.submit(lambda: runtime.Engine)
        return find_build(options.model, options.device, export_options(options))


def engine(options: argparse.Namespace) -> runtime.Engine:
    loaded = runtime.Engine(_build(options), **_engine_options(options))
    if loaded.manifest.random_weights and is_build(options.model):
        output.tell(loaded.manifest.label)
    return loaded


def model_pool(options: argparse.Namespace, recent: Sequence[str] = ()) -> ModelPool:
    """Return the pool that a chat picks from, with the model loaded if one is named.

    If none is, the first of the `recent` ones that is still built is picked.
    """
    folder = None if options.model is None else _build(options)
    from ui.chat.models import ModelPool

    if folder and options.device:  # A chat would move to the build's own device without a word.
        find_device(Manifest.load(folder).backend, options.device)
    name = options.given_model or next((each for each in recent if _is_built(each, options)), DEFAULT_MODEL)
    models = ModelPool(name, export_options(options), _engine_options(options), options.tenant)
    if folder:
        output.tell(str(models.load(models.first, folder).limits), faint=True)
    return models


def _is_built(model: str, options: argparse.Namespace) -> bool:
    try:
        return bool(names.device_for(names.find(artifacts_folder(options.artifacts), model).manifest))
    except runtime.IngotError:
        return False
