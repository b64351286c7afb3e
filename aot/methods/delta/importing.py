"""Makes a delta of a file that another program wrote: BitDelta's `diff.pt`, or a LoRA adapter."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from aot.architectures.registry import read_spec
from aot.catalog import Row, find_row
from aot.checkpoint.pickles import check_saved, plain_tensors
from aot.checkpoint.reader import FLOAT_TYPES
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.source_model import SourceModel
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer_file
from aot.methods.delta.adapter import named_base, named_folder, read_adapter
from aot.methods.delta.writing import has_tokenizer, write_tensors, write_text
from aot.progress import say
from runtime.format.delta import DELTA_FILE, Delta, DeltaMetadata
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import ADAPTER_FILE
from runtime.format.manifest import TextSettings
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json
from runtime.text.vocabulary import check_vocabulary

TokenizerSource = tuple[Path, Row]  # The folder of a tokenizer, and its model's row.


def import_delta(file: Path, base_model: str | None, tokenizer: str | None, output: Path) -> DeltaMetadata:
    """Convert a BitDelta file or an adapter, check it against its base, and return its description."""
    if file.name == DELTA_FILE:
        raise BadFile(f"{file.parent} is an Ingot delta already. Give it to --delta as it is.")

    @cache
    def base() -> SourceModel:
        named = named_base(read_json(file)) if file.name == ADAPTER_FILE else None
        return SourceModel(base_model or _named_model(named, file))

    description, opened = write_foreign(file, output, lambda: base().spec), base()
    source = _tokenizer_of(tokenizer) if tokenizer else listed_tokenizer(file, None)
    text = write_foreign_text(file, source, opened.folder, output)
    description = replace(description, text=text)
    description.save(output)
    vocab_size = check_fit(Delta.open(output, str(file)), opened.base)
    if text and (own := read_tokenizer_file(output)):
        check_vocabulary(str(file), own, text, vocab_size)
    return description.tied_to(opened.base)


def _named_model(named: str | None, file: Path) -> str:
    """Return the base that an adapter names, unless the name could stand for other weights here."""
    if not named:
        raise BadFile(f"{file} does not say what it was tuned from. Name that model with --base.")
    if folder := named_folder(named, file):
        return folder
    if os.path.exists(named) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", named):
        raise BadFile(f"{file} was trained on {named}, which cannot be identified here. Name that model with --base.")
    return named


def write_foreign_text(file: Path, source: TokenizerSource, base_folder: Path, output: Path) -> TextSettings | None:
    """Write the tokenizer and return its settings, with any generation config that is beside the file."""
    text = write_text(*source, base_folder, output)
    if not text or source[0] == file.parent:
        return text
    own = read_text_settings(file.parent, None, Row(file.parent.name))
    stop_tokens = sorted({*text.stop_tokens, *own.stop_tokens})
    return replace(text, sampling=own.sampling or text.sampling, stop_tokens=stop_tokens)


def write_foreign(file: Path, output: Path, base: Callable[[], ModelSpec]) -> DeltaMetadata:
    """Write the tensors of a BitDelta file or an adapter, and return what it says of itself."""
    if file.name == ADAPTER_FILE:
        tensors, description = read_adapter(file, base)
    else:
        config = read_spec(file.parent).to_config() if (file.parent / "config.json").is_file() else None
        tensors, description = _read_bitdelta(file), DeltaMetadata(config=config)
    for name, each in tensors.items():
        if each.dtype not in (torch.int32, *FLOAT_TYPES) or name == "__metadata__":  # That name is the format's own.
            raise BadFile(f"{name} in {file} is not a plain tensor of floats or int32. Save it again as one.")
        if each.dtype == torch.float64:
            tensors[name] = each.float()
    write_tensors(tensors, output)
    return description


def tied_to_named_folder(description: DeltaMetadata, file: Path) -> DeltaMetadata:
    """Record the fingerprints of the base that an adapter names, if that is a folder here."""
    if folder := named_folder(description.base_name, file):
        with suppress(IngotError):
            return description.tied_to(SourceModel(folder).base)
    return description


def listed_tokenizer(file: Path, model: str | None) -> TokenizerSource:
    """Find the tokenizer of `model`, which in `supported_models.json` may be only a name, or else use the file's."""
    if model and (Path(model).is_dir() or not has_tokenizer(file.parent)):
        try:
            return _tokenizer_of(model)
        except IngotError as error:
            say(f"warning: {file} goes without the tokenizer of {model}. {error}")
    return file.parent, Row(file.parent.name)


def _tokenizer_of(model: str) -> TokenizerSource:
    row = find_row(model)
    folder = CheckpointSource.open(row.hf_model_name).folder
    if not has_tokenizer(folder):
        raise BadFile(f"{model} has no tokenizer. Name the fine-tune, or a folder with its tokenizer.json.")
    return folder, row


def _read_bitdelta(file: Path) -> dict[str, Tensor]:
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
