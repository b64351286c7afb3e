"""Reads a LoRA adapter as PEFT saves it. Each pair is kept in f32 as it is, so nothing is lost."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from aot.checkpoint import Checkpoint
from runtime.errors import IngotError
from runtime.files import read_json
from runtime.layout import EMBEDDING, HEAD
from runtime.tenants.delta import Description

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_OTHER_METHODS = ("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE = "Merge it into its base with PEFT, and use `ingot delta create`."


def read_adapter(path: Path) -> tuple[dict[str, Tensor], Description]:
    """`path` is its `adapter_config.json`."""
    config = read_json(path)
    _check_method(config, path)
    if not (file := next((each for name in _WEIGHT_FILES if (each := path.parent / name).is_file()), None)):
        raise IngotError(f"{path.parent} has no {_WEIGHT_FILES[0]}. Copy the adapter's whole folder.")
    checkpoint = Checkpoint({file: []})
    tensors = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): checkpoint.stored(name)
        for name in checkpoint
    }
    for name in list(tensors):
        if found := re.fullmatch(r"(.+)\.lora_(A\.weight|embedding_A)", name):
            down, up = tensors.pop(name).float(), tensors.pop(f"{found[1]}.lora_{found[2].replace('A', 'B')}", None)
            if up is None or (down.ndim, up.ndim) != (2, 2) or not 0 < len(down) == up.shape[1]:
                raise IngotError(f"{name} in {file} has no partner that fits it. Copy the adapter again.")
            _add_pair(tensors, found[1], down, up.float() * _scale(config, found[1], len(down), path), file)
    if stray := next((name for name in tensors if "lora_" in name or "trainable_tokens" in name), None):
        raise IngotError(f"{file} holds {stray}, which plain LoRA has no place for. {_MERGE}")
    if not tensors:
        raise IngotError(f"{file} holds no tensors. Save the adapter again.")
    return tensors, _describe(config)


def _check_method(config: dict[str, Any], path: Path) -> None:
    unsupported = [name for name in _OTHER_METHODS if config.get(name)]
    unsupported += ["peft_type"] * (str(config.get("peft_type", "LORA")).upper() != "LORA")
    unsupported += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE)
    if unsupported:
        raise IngotError(f"{path}: {unsupported[0]} = {config[unsupported[0]]!r} is not plain LoRA. {_MERGE}")


def _scale(config: dict[str, Any], module: str, rank: int, path: Path) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        alpha = alphas[0] if alphas else config.get("lora_alpha", 8)
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (TypeError, AttributeError, re.error) as error:
        raise IngotError(
            f"{path}: lora_alpha or alpha_pattern is not as PEFT writes it ({error}). Correct it."
        ) from error


def _add_pair(tensors: dict[str, Tensor], module: str, down: Tensor, up: Tensor, file: Path) -> None:
    """A tenant replaces an embedding or a head rather than adding to it. PEFT saves the base's beside such a pair."""
    if (name := f"{module}.weight") not in (EMBEDDING, HEAD):
        tensors |= {f"{module}.A": down.T, f"{module}.B": up.T}
        return
    change = up @ down if name == HEAD else (up @ down).T
    if name not in tensors or tensors[name].shape != change.shape:
        raise IngotError(f"{file} adapts {module}, but lacks its weights. Save it with save_embedding_layers=True.")
    tensors[name] = tensors[name].float() + change


def _describe(config: dict[str, Any]) -> Description:
    """PEFT leaves a tied base's head alone when it changes the embedding, unless it is told otherwise."""
    settings = None if config.get("ensure_weight_tying") else {"tie_word_embeddings": False}
    named = config.get("base_model_name_or_path")
    return Description(named if named and isinstance(named, str) else None, config=settings)
