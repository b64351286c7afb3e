"""Writes a delta's folder, with its tensors and its tokenizer. The folder appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from aot.methods.gptq.journal import save_tensors
from runtime.format.delta import DELTA_FILE, TENSORS_FILE
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system import disk
from runtime.system.atomic import atomic_dir
from runtime.system.errors import IngotError


@contextmanager
def drafting(output: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder, which replaces `output` if all goes well. A bad place is refused before any work."""
    _check_place(output, force)
    with disk.writing(output, disk.OTHER_OUTPUT), atomic_dir(output) as folder:
        yield folder
        _check_place(output, force)


def _check_place(output: Path, force: bool) -> None:
    if os.path.lexists(output) and (held := set(os.listdir(output)) if output.is_dir() else {""}):
        if DELTA_FILE not in held or held - {DELTA_FILE, TENSORS_FILE, TOKENIZER_FILE}:
            raise IngotError(f"{output} exists, and holds something other than a delta. Give another --output.")
        if not force:
            raise IngotError(f"{output} is a delta already. Give another --output, or --force to replace it.")


def write_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    save_tensors({name: each.contiguous().clone() for name, each in tensors.items()}, folder / TENSORS_FILE)
    (folder / TENSORS_FILE).chmod(folder.stat().st_mode & 0o666)  # The library lets only its owner read it.
