"""Writes a delta's folder, which appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from aot import store
from aot.catalog import Row
from aot.tokenizer import read_text_settings, read_tokenizer
from runtime.errors import IngotError
from runtime.manifest import TOKENIZER_FILE, TextSettings
from runtime.tenants.delta import DELTA_FILE, TENSORS_FILE


@contextmanager
def drafting(output: Path, force: bool) -> Iterator[Path]:
    """An empty folder, which takes the place of `output` if all goes well. A bad place is refused before any work."""
    output = output.expanduser().resolve()
    _check_place(output, force)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=output.name[:100] + store.DRAFT_MARK, dir=output.parent) as scratch:
        (draft := Path(scratch, "delta")).mkdir()
        yield draft
        _check_place(output, force)
        store.discard(output)
        draft.rename(output)


def _check_place(output: Path, force: bool) -> None:
    if os.path.lexists(output) and (held := set(os.listdir(output)) if output.is_dir() else {""}):
        if DELTA_FILE not in held or held - {DELTA_FILE, TENSORS_FILE, TOKENIZER_FILE}:
            raise IngotError(f"{output} exists, and holds something other than a delta. Give another --output.")
        if not force:
            raise IngotError(f"{output} is a delta already. Give another --output, or --force to replace it.")


def write_tensors(tensors: dict[str, Tensor], draft: Path) -> None:
    try:
        save_file({name: each.detach().contiguous().clone() for name, each in tensors.items()}, draft / TENSORS_FILE)
    except SafetensorError as error:
        raise IngotError(f"Cannot write {draft / TENSORS_FILE} ({error}). Is the disk full?") from error
    (draft / TENSORS_FILE).chmod(draft.stat().st_mode & 0o666)  # The library lets only its owner read it.


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (TOKENIZER_FILE, "tokenizer.model", "vocab.json"))


def write_text(folder: Path, row: Row, draft: Path) -> TextSettings | None:
    """The tokenizer in a checkpoint's folder, if it has one, and what goes with it."""
    if not (has_tokenizer(folder) and (tokenizer := read_tokenizer(folder))):
        return None
    tokenizer.save(str(draft / TOKENIZER_FILE), pretty=False)
    return read_text_settings(folder, tokenizer, row)
