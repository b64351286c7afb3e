"""Makes a delta of a file that another program wrote: BitDelta's `diff.pt`, or a LoRA adapter."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from aot import origin
from aot.catalog import Row, find_row
from aot.checkpoint import FLOAT_TYPES
from aot.config import read_config
from aot.delta.adapter import read_adapter
from aot.delta.tokenizing import has_tokenizer, write_text
from aot.delta.writing import write_tensors
from aot.pickles import check_saved, plain_tensors
from aot.progress import say
from aot.source import Source
from runtime.errors import IngotError
from runtime.files import BadFile
from runtime.tenants.delta import DELTA_FILE, Delta, Description
from runtime.tenants.fit import check_fit
from runtime.tenants.offer import ADAPTER_FILE

Tokenizing = tuple[Path, Row]  # The folder of a tokenizer, and its model's row.


def import_delta(file: Path, base_model: str | None, tokenizer: str | None, draft: Path) -> Description:
    """Ties it to its base."""
    if file.name == DELTA_FILE:
        raise BadFile(f"{file.parent} is an Ingot delta already. Give it to --delta as it is.")
    description = write_foreign(file, draft)
    if not (base_model := base_model or description.base_name):
        raise BadFile(f"{file} does not say what it was tuned from. Name that model with --base.")
    opened = origin.Opened(base_model)
    text = write_text(*(_tokenizer_of(tokenizer) if tokenizer else _beside(file)), opened.folder, draft)
    replace(description, text=text).save(draft)
    check_fit(Delta.open(draft, str(file)), base := opened.base)
    return replace(description, base_name=base.name, base_fingerprint=base.fingerprint, text=text)


def write_foreign(file: Path, draft: Path) -> Description:
    """Writes its tensors, and gives what it says of itself."""
    if file.name == ADAPTER_FILE:
        tensors, description = read_adapter(file)
    else:
        config = origin.settings(read_config(file.parent)) if (file.parent / "config.json").is_file() else None
        tensors, description = _read_original(file), Description(config=config)
    for name, each in tensors.items():
        if each.dtype not in (torch.int32, *FLOAT_TYPES) or name == "__metadata__":  # That name is the format's own.
            raise BadFile(f"{name} in {file} is not a plain tensor of floats or int32. Save it again as one.")
    write_tensors(
        {name: each.float() if each.dtype == torch.float64 else each for name, each in tensors.items()}, draft
    )
    return description


def local_fingerprint(named: str | None) -> str | None:
    """Of the base that an adapter names, if that is a folder here. Otherwise its name is the only clue."""
    if named and Path(named).is_absolute() and os.path.isfile(Path(named, "config.json")):
        with suppress(IngotError):
            return origin.Opened(named).base.fingerprint
    return None


def listed_tokenizer(file: Path, model: str | None) -> Tokenizing:
    """`supported_models.json` names a tenant after its tokenizer's model, but the name may be only a name."""
    if model and (Path(model).is_dir() or not has_tokenizer(file.parent)):
        try:
            return _tokenizer_of(model)
        except IngotError as error:
            say(f"warning: {file} goes without the tokenizer of {model}. {error}")
    return _beside(file)


def _beside(file: Path) -> Tokenizing:
    return file.parent, Row(file.parent.name)


def _tokenizer_of(model: str) -> Tokenizing:
    folder = Source.open((row := find_row(model)).hf_model_name).folder
    if not has_tokenizer(folder):
        raise BadFile(f"{model} has no tokenizer. Name the fine-tune, or a folder with its tokenizer.json.")
    return folder, row


def _read_original(file: Path) -> dict[str, Tensor]:
    try:
        check_saved(file)
        held = torch.load(file, map_location="cpu", weights_only=True)
        tensors = plain_tensors(held, file)
        kept = {name: tensors[name] for name in held if not name.endswith(".inv_freq")}
    except Exception as error:  # A foreign file can make the unpickler raise anything.
        raise BadFile(f"{file} is damaged, or holds more than plain tensors. Copy it again.") from error
    if not any(name.endswith((".mask", ".A")) for name in kept):
        raise BadFile(f"{file} is not a BitDelta file: it has no masks. For a whole model, use `ingot delta create`.")
    return kept
