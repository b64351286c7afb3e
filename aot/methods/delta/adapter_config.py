"""Tells from `adapter_config.json` whether an adapter is plain LoRA, and which base it was trained on."""

import os
from pathlib import Path
from typing import Any

from runtime.system.files import BadFile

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
