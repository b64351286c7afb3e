"""Writes a delta's folder, with its tensors and its tokenizer. The folder appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from aot.catalog import Row
from aot.checkpoint.tokenizer import has_vocabulary, read_text_settings, read_tokenizer
from aot.checkpoint.tokenizer_config import ADDED_FILE, SETTINGS_FILE, TokenizerConfig
from aot.methods.saving import save_tensors
from runtime.format.delta import DELTA_FILE, TENSORS_FILE
from runtime.format.manifest import TOKENIZER_FILE, TextSettings
from runtime.system import disk
from runtime.system.atomic import atomic_dir
from runtime.system.errors import IngotError
from runtime.system.files import BadFile

_NO_SETTINGS = TextSettings(None, {}, [], None)


@contextmanager
def delta_dir(output: Path, force: bool) -> Iterator[Path]:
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


def has_tokenizer(folder: Path) -> bool:
    return has_vocabulary(folder) or any((folder / name).is_file() for name in (SETTINGS_FILE, ADDED_FILE))


def write_text(folder: Path, row: Row, base_folder: Path, output: Path) -> TextSettings | None:
    """Write the tokenizer in `folder`, if it has one. Return its template, stop tokens and sampling, if it has any."""
    if not has_tokenizer(folder):
        text = read_text_settings(folder, None, row)
        return None if text == _NO_SETTINGS else text
    is_whole = has_vocabulary(folder) or not has_vocabulary(base_folder)
    tokenizer = read_tokenizer(folder if is_whole else base_folder)
    if not tokenizer:
        raise BadFile(f"{folder} adds tokens, but its base has no tokenizer. Put its {TOKENIZER_FILE} beside it.")
    if not is_whole:
        _add_tokens(tokenizer, folder)
    tokenizer.save(str(output / TOKENIZER_FILE), pretty=False)
    return read_text_settings(folder, tokenizer, row)


def _add_tokens(tokenizer: Tokenizer, folder: Path) -> None:
    """Extend the base's tokenizer, for a fine-tune that has only a list of the tokens that it adds."""
    config = TokenizerConfig(folder)
    config.add_tokens(tokenizer, match_raw_text=True)
    if any(tokenizer.token_to_id(each.content) != token for token, each in config.listed_tokens().items()):
        raise BadFile(
            f"The tokenizer in {folder} is more than its base's with added tokens. Put its {TOKENIZER_FILE} or"
            " tokenizer.model there."
        )
