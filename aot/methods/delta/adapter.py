"""Reads a plain LoRA adapter as PEFT saves it, and refuses other kinds. Pairs are kept in f32, so nothing is lost."""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aot.checkpoint.delta_nets import interleaved_rows
from aot.checkpoint.names import usual_name
from aot.checkpoint.reader import FLOAT_TYPES, Checkpoint
from aot.checkpoint.stacked import EXPERT_STACKS, alternates_rows, split_stacked
from runtime.format.delta import DeltaMetadata
from runtime.format.layout import EMBEDDING, HEAD, MAX_EXPERTS, PER_LAYER_PROJECTION, PER_LAYER_TABLE
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile, read_json

MERGE = "Merge it into its base with PEFT, and use `ingot delta create`."

# A field that is not listed here must be off. PEFT keeps adding variants, and each would give plausible, wrong logits.
_FREE_FIELDS = {
    # Ingot follows these.
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying", "target_parameters"),
    *("base_model_name_or_path", "revision"),
    # These decide which tensors the adapter has, and those are checked against the base.
    *("task_type", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    "bias",
    # These matter only in training, or under a value of another field that is refused.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "merge_weights"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "fan_in_fan_out",  # PEFT turns it off for a Linear.
}
_CHOICES = {
    "peft_type": ("lora",),
    # The others move part of the base's weights into the adapter, and so train it on a changed base.
    "init_lora_weights": ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PATTERN_SECONDS = 5.0


def check_plain_lora(config: dict[str, Any], path: Path) -> None:
    """Refuse an adapter unless each of its settings is known to leave the arithmetic that of plain LoRA."""
    for name, value in config.items():
        if name in _CHOICES:
            is_plain = str(value).lower() in _CHOICES[name]
        else:
            is_plain = name in _FREE_FIELDS or value in (None, False, [])
        if not is_plain:
            raise BadFile(f"{path}: {name} = {value!r} is not known to be plain LoRA. {MERGE}")


def named_base(config: dict[str, Any]) -> str | None:
    """Return the folder or Hugging Face id that the adapter names, with `@revision` if it pins one."""
    named, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (named and isinstance(named, str)):
        return None
    return named if revision in (None, "", "main") or os.path.isabs(named) else f"{named}@{revision}"


def named_folder(named: str | None, adapter: Path) -> str | None:
    """Return the checkpoint that an adapter names, if that is a folder here.

    A relative name counts from where the training ran. That is taken to be here only if the adapter is below here too.
    """
    if not (named and os.path.isfile(os.path.join(named, "config.json"))):
        return None
    is_placed = os.path.isabs(named) or adapter.resolve().is_relative_to(Path.cwd())
    return os.path.realpath(named) if is_placed else None


def read_adapter(path: Path, base: Callable[[], ModelSpec]) -> tuple[dict[str, Tensor], DeltaMetadata]:
    """Return a delta's tensors and description, given the path of an `adapter_config.json`.

    The `base` is asked for only if a tensor must be split as its layout has it.
    """
    config = read_json(path)
    check_plain_lora(config, path)
    file = next((path.parent / name for name in _WEIGHT_FILES if (path.parent / name).is_file()), None)
    if not file:
        raise BadFile(f"{path.parent} has no {_WEIGHT_FILES[0]}. Copy the adapter's whole folder.")
    checkpoint = Checkpoint({file: []})
    tensors = {_renamed(name, config): checkpoint.read_raw(name) for name in checkpoint}
    tensors = {name: each for name, each in tensors.items() if usual_name(name) is not None}
    if odd := next((name for name, each in tensors.items() if each.dtype not in FLOAT_TYPES or not each.numel()), None):
        raise BadFile(f"{odd} in {file} is not a plain tensor of floats. Save the adapter again.")
    for name in list(tensors):
        if found := re.fullmatch(r"(.+)\.lora_(A\.weight|embedding_A)", name):
            module, kind = found.groups()
            down, up = tensors.pop(name).float(), tensors.pop(f"{module}.lora_{kind.replace('A', 'B')}", None)
            if up is None or (down.ndim, up.ndim) != (2, 2) or not 0 < len(down) == up.shape[1]:
                raise BadFile(f"{name} in {file} has no partner that fits it. Copy the adapter again.")
            if ".experts." in module and module.rpartition(".")[2] in EXPERT_STACKS:
                _add_stack(tensors, module, down, up.float(), config, path, alternates_rows(base()))
            else:
                _add_pair(tensors, module, down, up.float() * _scale(config, module, len(down), path), file)
    if stray := next((name for name in tensors if "lora_" in name or "trainable_tokens" in name), None):
        raise BadFile(f"{file} holds {stray}, which plain LoRA has no place for. {MERGE}")
    if not tensors:
        raise BadFile(f"{file} holds no tensors. Save the adapter again.")
    tensors = {usual_name(name) or name: each for name, each in tensors.items()}
    _split_by_layer(tensors, base)
    _split_interleaved(tensors, base)
    # PEFT leaves a tied base's head alone when it changes the embedding, unless it is told otherwise.
    settings = None if config.get("ensure_weight_tying") else {"tie_word_embeddings": False}
    return tensors, DeltaMetadata(named_base(config), config=settings)


def _split_by_layer(tensors: dict[str, Tensor], base: Callable[[], ModelSpec]) -> None:
    """Give each layer its part of what Gemma 4 has once for all. The projection's pairs share their first factor."""
    for name in (f"{PER_LAYER_PROJECTION}.A", f"{PER_LAYER_PROJECTION}.B", f"{PER_LAYER_TABLE}.weight"):
        if (whole := tensors.pop(f"model.{name}", None)) is not None:
            count = len(base().layers)
            parts = [whole] * count if name.endswith(".A") else torch.atleast_1d(whole).tensor_split(count, -1)
            tensors |= {f"model.layers.{at}.{name}": each for at, each in enumerate(parts)}


def _split_interleaved(tensors: dict[str, Tensor], base: Callable[[], ModelSpec]) -> None:
    """Split the pairs on Qwen3-Next's joined projections. One that does not fit the base is refused later."""
    for found in filter(None, [re.fullmatch(r"(.+)\.(in_proj_qkvz|in_proj_ba)\.B", name) for name in tensors]):
        (block, joined), net = found.groups(), next(iter(base().delta_nets.values()), None)
        parts = interleaved_rows(net)[joined] if net else {}
        if any(each.length == tensors[found[0]].shape[-1] for each in parts.values()):
            down, up = tensors.pop(f"{block}.{joined}.A"), tensors.pop(found[0])
            for part, rows in parts.items():
                tensors |= {f"{block}.{part}.A": down, f"{block}.{part}.B": up[:, rows.indices]}


def _renamed(name: str, config: dict[str, Any]) -> str:
    """Strip PEFT's wrappers from a name. It wraps experts once for each adapted stack, `gate_up_proj` innermost."""
    is_inner = ".base_layer." in name or "down_proj" not in str(config.get("target_parameters"))
    name = name.removeprefix("base_model.model.").replace(".base_layer", "")
    return name.replace(".experts.lora_", f".experts.{'gate_up_proj' if is_inner else 'down_proj'}.lora_")


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Stop a regex that backtracks too long. Only a signal stops `re`, and only the main thread gets signals."""

    def stop(*_: object) -> None:
        raise TimeoutError("a pattern takes too long to match")

    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, stop)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _setting(config: dict[str, Any], module: str, field: str, by_pattern: str, path: Path) -> float:
    """Return a module's rank or alpha: that of the first pattern that matches it, or else the adapter's."""
    try:
        patterns = (config.get(by_pattern) or {}).items()
        with _time_limit(_PATTERN_SECONDS):
            matches = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        return float((matches[0] if matches else config.get(field, 8)) / 1)  # The division refuses a string.
    except (TypeError, AttributeError, ValueError, OverflowError, RecursionError, TimeoutError, re.error) as error:
        raise BadFile(f"{path}: {field} or {by_pattern} is not as PEFT writes it ({error}). Correct it.") from error


def _scale(config: dict[str, Any], module: str, rank: int, path: Path) -> float:
    alpha = _setting(config, module, "lora_alpha", "alpha_pattern", path)
    return alpha / rank ** (0.5 if config.get("use_rslora") else 1)


def _add_stack(
    tensors: dict[str, Tensor],
    module: str,
    down: Tensor,
    up: Tensor,
    config: dict[str, Any],
    path: Path,
    alternates: bool,
) -> None:
    """Split one pair for all experts, where `down` is `[experts * rank, in]` and `up` is `[out, rank * experts]`."""
    stem, _, stack = module.rpartition(".")
    rank = _setting(config, module, "r", "rank_pattern", path)
    if not rank >= 1 or rank % 1 or len(down) % rank or len(down) > rank * MAX_EXPERTS:
        raise BadFile(f"{path}: the rank {rank:g} does not fit the weights of {module}. Copy the adapter again.")
    ups = (up * _scale(config, module, int(rank), path)).unflatten(1, (int(rank), -1)).unbind(2)
    for expert, (expert_down, expert_up) in enumerate(zip(down.split(int(rank)), ups, strict=True)):
        for part, rows in zip(EXPERT_STACKS[stack], split_stacked(expert_up, stack, alternates), strict=True):
            _add_pair(tensors, f"{stem}.{expert}.{part}", expert_down, rows, path)


def _add_pair(tensors: dict[str, Tensor], module: str, down: Tensor, up: Tensor, file: Path) -> None:
    """Add a pair. A tenant replaces an embedding or head, so such a pair is merged into the weights saved with it."""
    name = f"{module}.weight"
    if usual_name(name) not in (EMBEDDING, HEAD, f"model.{PER_LAYER_TABLE}.weight"):
        for part, rows in _unfused(module, up, down.shape[1]).items():
            tensors |= {f"{part}.A": down.T, f"{part}.B": rows.T}
        return
    left, right = (up, down) if usual_name(name) == HEAD else (down.T, up.T)
    if name not in tensors or tensors[name].shape != (len(left), right.shape[1]):
        raise BadFile(f"{file} adapts {module}, but lacks its weights. Save it with save_embedding_layers=True.")
    tensors[name] = tensors[name].float() + left @ right


def _unfused(module: str, up: Tensor, hidden: int) -> dict[str, Tensor]:
    """Split the rows of a pair on Phi-3's fused projections. Sizes that do not fit the base are refused later."""
    block, _, name = module.rpartition(".")
    if name == "qkv_proj":
        parts = {"q": up[:hidden]} | dict(zip("kv", up[hidden:].tensor_split(2), strict=True))
    elif name == "gate_up_proj":
        parts = dict(zip(("gate", "up"), up.tensor_split(2), strict=True))
    else:
        return {module: up}
    return {f"{block}.{part}_proj": rows for part, rows in parts.items()}
