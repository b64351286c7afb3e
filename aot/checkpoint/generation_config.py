"""Reads the sampling settings that a checkpoint's makers recommend."""

from pathlib import Path

from runtime.format.sampling_ranges import MODEL_SETTINGS, check_defaults
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json


def read_sampling(folder: Path) -> dict[str, float]:
    """Return the settings that generation_config.json states. Older checkpoints have them in config.json."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    fields = read_json(path, optional=True)
    stated = {name: fields[name] for name in MODEL_SETTINGS if fields.get(name) is not None}
    if fields.get("do_sample") is False:
        if path.name == "config.json":  # transformers used to write all its own defaults there.
            return {}
        stated["temperature"] = 0
    if stated.get("top_k") == -1:  # vLLM's spelling of off.
        stated["top_k"] = 0
    try:
        check_defaults(stated)
    except IngotError as error:
        raise BadFile(f"{path}: {error} Correct it there.") from None
    return stated
