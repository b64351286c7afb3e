"""Finds a checkpoint's family, and reads its `config.json` as a `ModelSpec`. Nothing else looks at `model_type`."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from aot.architectures import families
from aot.architectures.config import Config
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile, read_json
from runtime.system.validation import validate

# By `model_type`, which is the name of the family's file.
FAMILIES: dict[str, type[Config]] = {
    each.name: import_module(f"{families.__name__}.{each.name}").FAMILY for each in iter_modules(families.__path__)
}
USE_A_FAMILY = f"Use a model of one of these: {', '.join(FAMILIES)}."


def family_of(folder: Path) -> type[Config]:
    """Return the family of the checkpoint in a folder, or the base class if it has no config or an unknown one."""
    return FAMILIES.get(str(read_json(folder / "config.json", optional=True).get("model_type")), Config)


def gguf_model_type(architecture: str, has_experts: bool) -> str | None:
    """Return the `model_type` of a GGUF file. Mistral's say llama and are read so, and Mixtral's say llama too."""
    for name, family in FAMILIES.items():
        is_moe = "num_local_experts" in family.model_fields
        if (family.gguf_architecture or name) == architecture and is_moe == has_experts:
            return name
    return None


def read_spec(folder: Path, name: str | None = None) -> ModelSpec:
    """Read a checkpoint's spec. Errors call it `name`, if given, since a download's folder means little to its user."""
    path, name = folder / "config.json", name or str(folder)
    if not path.is_file():
        raise BadFile(
            f"{name} has no config.json. Give the folder of a Hugging Face checkpoint or a build, or a GGUF file."
        )
    return parse_spec(read_json(path), name)


def parse_spec(fields: dict[str, Any], name: str) -> ModelSpec:
    where, model_type = f"config.json of {name}", str(fields.get("model_type"))
    if model_type not in FAMILIES:
        raise BadFile(f"{where}: the architecture {model_type!r} (model_type) is not supported. {USE_A_FAMILY}")
    if "CausalLM" not in str(fields.get("architectures") or "CausalLM"):
        raise BadFile(
            f"{where}: architectures = {fields['architectures']!r} does not write text. Use a ...ForCausalLM model."
        )
    if fields.get("quantization_config"):
        check_packing(fields["quantization_config"], where)
    config = validate(FAMILIES[model_type], fields, where)
    try:
        return config.spec()
    except ValueError as error:
        raise BadFile(f"{where}: {error}") from error


_PACKINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": ("false",)},
    "awq": {"version": ("gemm",), "zero_point": ("true",)},
}


def check_packing(settings: Any, where: str) -> None:
    """Refuse a `quantization_config` unless it describes GPTQ or AWQ codes in a layout that we read."""
    method = str(settings.get("quant_method") if isinstance(settings, dict) else None).lower()
    if method not in _PACKINGS:
        raise BadFile(f"{where}: quantization_config has the method {method!r}. Use GPTQ, AWQ, GGUF or float weights.")
    for name, choices in _PACKINGS[method].items():
        if settings.get(name) is not None and str(settings[name]).lower() not in choices:
            raise BadFile(
                f"{where}: quantization_config has {name} = {settings[name]!r}."
                f" Use a checkpoint with {' or '.join(choices)}."
            )
