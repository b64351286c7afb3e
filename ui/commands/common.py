"""The options and argument types that `ingot`'s subcommands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aot.cache import names
from aot.cache.store import artifacts_folder
from runtime.format.builds import QUANTIZATIONS, is_build, whole_number
from runtime.format.manifest import Manifest
from runtime.placement.choice import Choice, is_left_open, parse_device
from runtime.system.errors import IngotError
from runtime.system.files import user_path
from ui.chat import devices
from ui.terminal.output import tell

MODEL_HELP = "a name from `ingot list --all`, a Hugging Face id such as owner/name[:Q4_K_M], a folder or a GGUF file"
CHECKPOINT_HELP = "a name from `ingot list --all`, a Hugging Face id, or a checkpoint's folder"


def add_command(group: Any, name: str, run: Any, has_json: bool = False, **more: Any) -> argparse.ArgumentParser:
    """Add a subcommand. The docstring of `run` is its help."""
    parser = group.add_parser(name, help=run.__doc__, description=run.__doc__, **more)
    parser.set_defaults(run=run)
    if has_json:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def add_command_group(commands: Any, name: str, help_text: str) -> Any:
    parser = commands.add_parser(name, help=help_text, description=help_text)
    return parser.add_subparsers(required=True, metavar="ACTION")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def port_from(lowest: int) -> Callable[[str], int]:
    return whole_number(lowest, 65535, "a port,")


def positive_number(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text, re.ASCII) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def output_folder(given: Path | None, source: str | Path, kind: str) -> Path:
    """Return the folder for --output. The default is the source's name, with `kind` as its ending."""
    name = re.sub(r"[^\w.-]+", "_", os.path.basename(os.path.abspath(source)))
    return user_path(given or f"{name}.{kind}").resolve()


def export_options(options: argparse.Namespace) -> dict[str, Any]:
    return {action.dest: getattr(options, action.dest) for action in options.export_options}


def build_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the export options, with the backend that a --device stands for."""
    return devices.with_backend(getattr(options, "device", None), export_options(options))


def add_device_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    help_text = f"{purpose}: such as cpu, cuda://1, or vulkan,cpu to split it (default: auto, a GPU if one will do)"
    parser.add_argument("--device", type=parse_device, help=help_text)


def choose_build(options: argparse.Namespace, model: str, given: dict[str, Any], **how: Any) -> Choice:
    """Return the model's build and its devices, and say what was chosen."""
    found = devices.choose(model, options.device, given, tokens=devices.tokens_asked(vars(options)), **how)
    remark, name = found.remark, getattr(options, "given_model", model)
    if is_build(model) and not is_build(name) and is_left_open(options.device, given):
        remark = devices.remark_on_name(name, Manifest.load(found.folder))
    if remark:
        tell(remark, faint=True)
    return found


def resolve_model(options: argparse.Namespace) -> None:
    """Put in MODEL's place the build that it names, or for a command that needs float weights, that build's source."""
    options.given_model, artifacts = options.model, artifacts_folder(options.artifacts)
    if options.model and "export_options" not in options:
        options.model = names.source(artifacts, options.model)
    elif options.model:
        wanted = build_options(options)
        if is_build(meant := names.resolve(artifacts, options.model, wanted)[0]) and meant != options.model:
            manifest = Manifest.load(Path(meant))
            needs_room = any(getattr(options, name, None) for name in ("delta", "supported_models", "delta_dir"))
            needs_head = getattr(options, "speculate", None) == "eagle"
            can_run = not devices.has_outgrown(artifacts, options.model, wanted)
            if can_run and (manifest.tenants or not needs_room) and (manifest.draft or not needs_head):
                options.model = meant
                if "alias" in options:  # A server lists it by its name.
                    options.alias = options.alias or options.given_model


def add_writer_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that works in torch, on text that a build of the model generates."""
    add = parser.add_argument
    add("--quantization", choices=QUANTIZATIONS, default="auto", help="of the build that writes text (default: auto)")
    add_device_option(parser, "where that build runs")
    add("--threads", type=whole_number(1, 4096), metavar="N", help="at most this many (default: one per core)")
    add("--artifacts", type=Path, metavar="DIR", help="the cache of builds (also INGOT_ARTIFACTS)")


def writer_build(options: argparse.Namespace) -> Choice:
    calibration = "builtin" if options.quantization in ("auto", "int4") else "none"  # A row's own could take hours.
    chosen = {"quantization": options.quantization, "calibration": calibration, "artifacts": options.artifacts}
    return choose_build(options, options.model, chosen)


def limit_torch(options: argparse.Namespace) -> None:
    import torch

    if options.threads:
        torch.set_num_threads(min(options.threads, torch.get_num_threads()))


def refuse_options(options: argparse.Namespace, refused: list[str], cause: str) -> None:
    """Refuse the first of these options that was given. `cause` follows its flag in the message."""
    for name in refused:
        if getattr(options, name) is not None:
            raise IngotError(f"--{name.replace('_', '-')} {cause}")
