"""Makes a delta of a file that another program wrote: BitDelta's `diff.pt`, or a LoRA adapter."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from aot import origin
from aot.catalog import Row, find_row
from aot.config import read_config
from aot.delta.adapter import read_adapter
from aot.delta.writing import has_tokenizer, write_tensors, write_text
from aot.progress import say
from aot.source import Source
from runtime.errors import IngotError
from runtime.tenants.delta import DELTA_FILE, Delta, Description
from runtime.tenants.fit import check_fit
from runtime.tenants.offer import ADAPTER_FILE

Tokenizing = tuple[Path, Row]  # The folder of a tokenizer, and its model's row.


def import_delta(file: Path, base_model: str | None, tokenizer: str | None, draft: Path) -> Description:
    """Ties it to its base."""
    if file.name == DELTA_FILE:
        raise IngotError(f"{file.parent} is an Ingot delta already. Give it to --delta as it is.")
    description = convert(file, draft, _tokenizer_of(tokenizer) if tokenizer else None)
    if not (base_model := base_model or description.base_name):
        raise IngotError(f"{file} does not say what it was tuned from. Name that model with --base.")
    base = origin.Opened(base_model).base
    replace(description, base_fingerprint=None).save(draft)
    check_fit(Delta.open(draft, str(file)), base)
    return replace(description, base_name=base.name, base_fingerprint=base.fingerprint)


def convert(file: Path, draft: Path, tokenizer: Tokenizing | None) -> Description:
    """Writes all but the description. The tokenizer is by default the one beside the file."""
    if file.name == ADAPTER_FILE:
        tensors, description = read_adapter(file)
    else:
        config = origin.settings(read_config(file.parent)) if (file.parent / "config.json").is_file() else None
        tensors, description = _read_original(file), Description(config=config)
    write_tensors(tensors, draft)
    return replace(description, text=write_text(*tokenizer or (file.parent, Row(file.parent.name)), draft))


def spare_tokenizer(file: Path, model: str | None) -> Tokenizing | None:
    """`supported_models.json` names a tenant after its tokenizer's model, but the name may be only a name."""
    if not model or (has_tokenizer(file.parent) and not Path(model).is_dir()):
        return None
    try:
        return _tokenizer_of(model)
    except IngotError as error:
        say(f"warning: {file} gets the base's tokenizer. {error}")
        return None


def _tokenizer_of(model: str) -> Tokenizing:
    folder = Source.open((row := find_row(model)).hf_model_name).folder
    if not has_tokenizer(folder):
        raise IngotError(f"{model} has no tokenizer. Name the fine-tune, or a folder with its tokenizer.json.")
    return folder, row


def _read_original(file: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        kept = {name: each.detach() for name, each in tensors.items() if not name.endswith(".inv_freq")}
    except Exception as error:  # A foreign file can make the unpickler raise anything.
        raise IngotError(f"{file} is damaged, or holds more than plain tensors. Copy it again.") from error
    if not any(name.endswith((".mask", ".A")) for name in kept):
        raise IngotError(
            f"{file} is not a BitDelta file: it has no masks. For a whole model, use `ingot delta create`."
        )
    if odd := [
        name for name, each in kept.items() if each.layout != torch.strided or each.is_meta or each.is_quantized
    ]:
        raise IngotError(f"{odd[0]} in {file} is not a plain tensor. Copy the file again.")
    return kept
