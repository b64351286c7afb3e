"""Writes a delta's folder, which appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from aot.cache import store
from runtime.format.delta import DELTA_FILE, TENSORS_FILE
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system import disk
from runtime.system.errors import IngotError


@contextmanager
def drafting(output: Path, force: bool) -> Iterator[Path]:
    """An empty folder, which takes the place of `output` if all goes well. A bad place is refused before any work."""
    _check_place(output, force)
    with disk.writing(output, disk.OTHER_OUTPUT):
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
