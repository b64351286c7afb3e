"""Finds a checkpoint's family, and reads its `config.json` as a `ModelSpec`. Nothing else looks at `model_type`."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from aot.architectures import families
from aot.architectures.config import Config
from aot.architectures.packings import check_packing
from aot.architectures.pooling import read_pooling
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile, read_json
from runtime.system.validation import validate

# By `model_type`, which is the name of the family's file.
FAMILIES: dict[str, type[Config]] = {
    each.name: import_module(f"{families.__name__}.{each.name}").FAMILY for each in iter_modules(families.__path__)
}
# The family that a multimodal model's `text_config` has if it names none.
MULTIMODAL = {
    each.multimodal_type: name for name, each in reversed(FAMILIES.items()) if "multimodal_type" in vars(each)
}
USE_A_FAMILY = f"Use a model of one of these: {', '.join(sorted(map(str, {*FAMILIES, *MULTIMODAL})))}."


def is_multimodal(fields: dict[str, Any]) -> bool:
    return str(fields.get("model_type")) in MULTIMODAL


def text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a config's fields, or of a multimodal model those of its text model."""
    if not (is_multimodal(fields) and isinstance(inner := fields.get("text_config"), dict)):
        return fields
    outer = {name: fields[name] for name in ("tie_word_embeddings", "quantization_config") if name in fields}
    return {"model_type": MULTIMODAL[fields["model_type"]]} | inner | outer | {"architectures": None}


def family_of(folder: Path) -> type[Config]:
    """Return the family of the checkpoint in a folder, or the base class if it has no config or an unknown one."""
    return FAMILIES.get(str(text_fields(read_json(folder / "config.json", optional=True)).get("model_type")), Config)


def gguf_model_type(architecture: str, has_experts: bool) -> str | None:
    """Return the `model_type` of a GGUF file. Mistral's say llama and are read so, and Mixtral's say llama too."""
    if architecture == "llama":
        return "mixtral" if has_experts else "llama"
    return next((name for name, each in FAMILIES.items() if (each.gguf_architecture or name) == architecture), None)


def read_spec(folder: Path, name: str | None = None) -> ModelSpec:
    """Read a checkpoint's spec. Errors call it `name`, if given, since a download's folder means little to its user."""
    path, name = folder / "config.json", name or str(folder)
    if not path.is_file():
        raise BadFile(
            f"{name} has no config.json. Give the folder of a Hugging Face checkpoint or a build, or a GGUF file."
        )
    fields = read_json(path)
    if read_pooling(folder, name):  # It is saved without a head, and the step's goes unused.
        fields |= {"architectures": None, "tie_word_embeddings": True}
    return parse_spec(fields, name)


def parse_spec(fields: dict[str, Any], name: str) -> ModelSpec:
    fields = text_fields(fields)
    if is_multimodal(fields):
        raise BadFile(f"config.json of {name} has no text_config. Download it again.")
    where, model_type = f"config.json of {name}", str(fields.get("model_type"))
    if model_type not in FAMILIES:
        raise BadFile(f"{where}: the architecture {model_type!r} (model_type) is not supported. {USE_A_FAMILY}")
    if "CausalLM" not in str(fields.get("architectures") or "CausalLM"):
        raise BadFile(
            f"{where}: architectures = {fields['architectures']!r} does not write text. Use a ...ForCausalLM model,"
            " or an embedding model that sentence-transformers has saved."
        )
    if fields.get("quantization_config"):
        check_packing(fields["quantization_config"], where)
    config = validate(FAMILIES[model_type], fields, where)
    try:
        return config.spec()
    except ValueError as error:
        raise BadFile(f"{where}: {error}") from error
