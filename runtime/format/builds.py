"""Finds or makes a model's build. The builder runs as a child process, so this one never loads torch."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from runtime.format.layout import MAX_TENANTS
from runtime.format.manifest import (
    MANIFEST_FILE,
    MODULE_FILE,
    PRUNING_FILE,
    THRESHOLDS_FILE,
    WEIGHTS_FILES,
    Manifest,
    rules_file,
)
from runtime.format.split import expert_layers
from runtime.system import child
from runtime.system.errors import IngotError
from runtime.system.files import read_text, user_path
from runtime.system.hardware import DRIVERS, MAX_DEVICES

QUANTIZATIONS = ("auto", "int4", "int8", "none")
EXPERT_RULES = ("error", "mcmoe")
PRECISIONS = ("f16", "f32")
PLACEMENT_OPTIONS = ("backend", "target", "layers", "experts")
KV_CACHES = ("auto", "int8")
REFUSE_ON_STDOUT = "--refuse-on-stdout"  # So that a parent can raise the builder's own message.
FOR_DEVICE = "--for-device"  # The one that the build is about to run on. It chooses the target, unless that is given.
FOOTPRINT = "--footprint"  # Prints what the model would take in memory, and builds nothing.
REFRESH = "--refresh"  # Asks the hub for its newest revision first.
_LONGEST_TEMPLATE = 1_000_000
_RULES = {"thresholds": (THRESHOLDS_FILE, "thresholds"), "prune_experts": (PRUNING_FILE, "rules")}


def whole_number(lowest: int, highest: int, noun: str = "a whole number") -> Callable[[str], int]:
    """Return an argparse type that takes a whole number in this range."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {lowest} to {highest}")
        return int(text)

    return parse


def _bits(highest: int, example: float, text: str) -> float:
    if not re.fullmatch(r"\d{1,2}(\.\d+)?", text, re.ASCII) or not 1 <= float(text) <= highest:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {highest}, such as {example}")
    return float(text)


def _backends(text: str) -> str:
    names = [each.strip() for each in text.split(",")]
    if len(names) > MAX_DEVICES or not {*names} <= DRIVERS.keys():
        raise argparse.ArgumentTypeError(f"{text!r:.100} is not one of {', '.join(DRIVERS)}, or a list of those")
    return ",".join(names)


def _layers(text: str) -> str:
    if not re.fullmatch(r"0*[1-9]\d{0,3}( *, *0*[1-9]\d{0,3})*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r:.100} is not a list of whole numbers above 0, such as 20,12")
    return ",".join(str(int(each)) for each in text.split(","))


def _experts(text: str) -> str:
    if not re.fullmatch(r"cpu(:[1-9]\d{0,3})?", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            f"{text!r:.100} is not cpu, or such as cpu:12 for the first 12 layers' experts"
        )
    return text


def add_export_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Add the options that `python -m aot.export` and every `ingot` command share. Each is None unless given."""
    add = parser.add_argument_group("export options").add_argument
    bits, expert_bits = partial(_bits, 16, 3.5), partial(_bits, 3, 2.5)
    return [
        add(
            "--backend", type=_backends, help=f"{', '.join(DRIVERS)}; or several, as in vulkan,cpu, to split the model"
        ),
        add("--layers", type=_layers, metavar="N,N", help="how many go on each device of a split model"),
        add("--experts", type=_experts, metavar="cpu[:N]", help="keep the experts off the GPU: all, or N layers'"),
        add("--target", help="what to build for, such as aarch64, sm_80 or portable (default: what is here)"),
        add(
            "--quantization",
            choices=QUANTIZATIONS,
            help="auto, the default, is an int4 mix or a checkpoint's own codes",
        ),
        add("--bits", type=bits, metavar="X", help="bits per weight in all, spent where they lower the error most"),
        add("--expert-bits", type=expert_bits, metavar="X", help="each expert gets 1 to 3 bits, X on average"),
        add("--expert-allocation", type=Path, metavar="PATH", help="their widths, or MC-MoE's statistics for them"),
        add("--expert-rule", choices=EXPERT_RULES, help="spends --expert-bits (default: error; mcmoe for its files)"),
        add(
            "--calibration",
            metavar="builtin|FILE|auto|none",
            help="text to round the weights on; auto: the model writes it",
        ),
        add("--precision", choices=PRECISIONS, help="type of the KV cache and unquantized weights (default: f16)"),
        add("--kv-cache", choices=KV_CACHES, help="int8 takes about half the memory (default: auto, the precision)"),
        add("--tenants", type=whole_number(0, MAX_TENANTS), metavar="N", help="room for N fine-tunes (default: none)"),
        add(
            "--draft",
            metavar="MODEL|HEAD|mtp|auto|none",
            help="what proposes tokens; auto: that of its row in model_map.yaml, which is the default on a CPU",
        ),
        add("--thresholds", type=Path, metavar="FILE", help="from `ingot calibrate`: decode faster, and less exactly"),
        add("--prune-experts", type=Path, metavar="FILE", help="from `ingot experts calibrate`: faster, less exact"),
        add("--chat-template", type=Path, metavar="FILE", help="in Jinja, for a model that has none or a wrong one"),
        add("--external-weights", choices=WEIGHTS_FILES, help="the kind of weight file (default: irpa)"),
        add("--random-weights", action="store_true", default=None, help="for benchmarks: needs only config.json"),
        add("--artifacts", type=Path, metavar="DIR", help="the cache of builds (also INGOT_ARTIFACTS)"),
    ]


def is_build(model: str) -> bool:
    """Tell whether this is a build's folder, even one that has lost its manifest, so that the error names that."""
    return any(os.path.isfile(os.path.join(os.path.expanduser(model), name)) for name in (MANIFEST_FILE, MODULE_FILE))


def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the export options that ask for something other than the default."""
    usual = [("quantization", "auto"), ("kv_cache", "auto"), ("target", "host")]
    return {name: value for name, value in options.items() if value is not None and (name, value) not in usual}


def named_build(name: str) -> Path:
    """Return the build that `ingot list` shows under this name. Nothing is downloaded or built."""
    return Path(run_builder("aot.cache.names", ["--", name], f"search for {name}").splitlines()[-1])


def check_options(folder: Path, options: Mapping[str, Any]) -> None:
    """Refuse a build that these export options would not have made."""
    manifest = Manifest.load(folder)
    for name, value in chosen(options).items():
        actual = getattr(manifest, name, value)
        if name == "draft" and actual:  # A build records only its name.
            is_same = value in ("auto", actual.row) or Path(value).name == Path(actual.name).name
            actual = value if is_same else actual.name
        elif name == "draft":
            actual = "none"
        if name in ("calibration", "expert_allocation"):  # And only the file's.
            value, actual = Path(value).name, actual or "none"
        if name in PLACEMENT_OPTIONS:
            value, actual = _placement_option(manifest, name, value)
        if name == "kv_cache":
            actual = manifest.cache_type
        if name == "chat_template" and read_template(value) != manifest.text.chat_template:
            raise IngotError(f"{folder} was not built with the template in {value}. To use it, name the model instead.")
        if name in _RULES:
            _check_rules(folder, manifest, Path(value), *_RULES[name])
        elif value != actual:
            raise IngotError(f"{folder} was built with {name} {actual}. To change that, name the model instead.")


def _placement_option(manifest: Manifest, name: str, value: str) -> tuple[str, str]:
    """Return an option's value and the build's own, in one spelling."""
    placement, targets = manifest.placement, [each.target for each in manifest.shards]
    if name == "target":
        return value, value if {*value.split(",")} <= {*targets} else ",".join(targets)
    if name == "layers":
        return value, ",".join(map(str, placement.layers))
    if name == "experts" and {*placement.backends} == {"cpu"}:
        return value, value
    if name == "experts" and manifest.split and manifest.split.expert_layers:
        value = f"cpu:{expert_layers(value, manifest.split.expert_layers)}"
    return value, placement.options()[name] or "none on the CPU"


def read_template(given: Path | str) -> str:
    """Return the text of --chat-template's file."""
    if not os.path.exists(path := user_path(given)):
        raise IngotError(f"There is no file {given}. Give --chat-template the path of a template in Jinja.")
    if not (text := read_text(path, _LONGEST_TEMPLATE + 1)).strip() or len(text) > _LONGEST_TEMPLATE:
        raise IngotError(f"{given} is empty, or has over {_LONGEST_TEMPLATE:,} characters. Give a template in Jinja.")
    return text


def _check_rules(folder: Path, manifest: Manifest, given: Path, name: str, noun: str) -> None:
    given = rules_file(given, name)
    if not (name in manifest.files and given.is_file() and read_text(given) == read_text(folder / name)):
        raise IngotError(f"{folder} was not built with the {noun} in {given}. To use them, name the model instead.")


def flags(options: Mapping[str, Any]) -> list[str]:
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value is not None}
    return [flag if value is True else f"{flag}={value}" for flag, value in named.items()]


def export(
    model: str, options: Sequence[str] = (), *, watch: child.Watcher | None = None, token: str | None = None
) -> Path:
    """Return the build's folder, made first if it is not cached. Progress goes to `watch`, or else to stderr."""
    output = run_builder("aot.export", [f"--model={model}", *options], f"export of {model}", watch, token)
    return Path(output.splitlines()[-1])


def run_builder(
    module: str, options: Sequence[str], work: str, watch: child.Watcher | None = None, token: str | None = None
) -> str:
    """Run one of the builder's modules as a child, and return its stdout. `work` is what errors call it."""
    status, output = run_module(module, [REFUSE_ON_STDOUT, *options], watch, token)
    if status < 0:
        raise IngotError(f"The {work} was killed by signal {-status}. Is there enough free memory?")
    if status:
        raise IngotError(output or f"The {work} failed. `python -m {module}` will show why.")
    return output


def run_module(
    module: str, options: Sequence[str], watch: child.Watcher | None = None, token: str | None = None
) -> tuple[int, str]:
    """Run one of our modules as a child, and return its exit status and its stdout."""
    # -P keeps the user's folder off the child's import path; it gets this copy of Ingot instead.
    search = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-P", "-m", module, *options]
    if any("\0" in each or len(each) > 4096 for each in command):
        raise IngotError("The model's name or an option is too long, or holds a null character. Type it again.")
    # Other users can read a command line, but not an environment.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)} | ({"HF_TOKEN": token} if token else {})
    if sys.platform == "win32":  # A pipe would have the old code page.
        environment["PYTHONUTF8"] = "1"
    return child.run(command, environment, watch)
