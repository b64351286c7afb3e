"""The passages that thresholds are calibrated and judged on: from a file, or written by the model itself."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from aot.calibration.evaluation import Passage
from aot.calibration.passages import check_tokens, cut, start_writer
from aot.checkpoint.tokenizer import read_tokenizer
from aot.progress import counter
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError, first_line

LENGTH = 256  # Tokens in a passage, at most.
JUDGED = 8


def from_file(path: Path, folder: Path, spec: ModelSpec, most: int) -> list[Passage]:
    """Plain text, or token ids in a .npy file. `folder` is the checkpoint's."""
    length = _length(spec)
    if path.suffix.lower() == ".npy":
        rows = torch.from_numpy(np.array(_token_ids(path)[:most, :length], np.int64))
    else:
        rows = cut(path, read_tokenizer(folder), most, length)[:, :length]
    return _plain(check_tokens(rows, path, spec).tolist())


def at_random(spec: ModelSpec, count: int) -> list[Passage]:
    length = _length(spec)
    return _plain(np.random.default_rng(0).integers(spec.vocab_size, size=(count, length)).tolist())


def written(build: Path, spec: ModelSpec, count: int, device: str | None, threads: int | None) -> list[Passage]:
    """A chat model writes both sides of its chats."""
    writer, passages = start_writer(build, spec, _length(spec), device=device, threads=threads), list[Passage]()
    with counter("Writing calibration text", count) as progress:
        for ended in writer.run(islice(writer.scripts(None), count), lambda: False):
            passages += [Passage(each.tokens.tolist(), each.reply_start) for each in ended if each.reply_start]
            progress.update(len(ended))
    if not passages:
        raise IngotError("The model ends every reply at once. Give --calibration a text file.")
    return passages


def divide(passages: Sequence[Passage], count: int) -> tuple[list[Passage], list[Passage]]:
    """At most `count` to calibrate on, and any more, from all over the text, to judge on."""
    spare = max(0, len(passages) - count)
    held_out = {(2 * number + 1) * len(passages) // (2 * spare) for number in range(spare)}
    return [each for at, each in enumerate(passages) if at not in held_out], [passages[at] for at in sorted(held_out)]


def _length(spec: ModelSpec) -> int:
    return min(LENGTH, spec.max_position_embeddings)


def _plain(rows: Iterable[list[int]]) -> list[Passage]:
    """The first quarter of each stands for a prompt."""
    return [Passage(each, len(each) // 4) for each in rows]


def _token_ids(path: Path) -> np.memmap:
    try:
        ids = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A foreign header can make NumPy's parser raise anything.
        raise IngotError(f"Cannot read {path} as a NumPy array ({first_line(error)}). Save it with np.save.") from error
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
        raise IngotError(f"{path} holds {ids.dtype} {list(ids.shape)}. Give whole numbers, as [passages, tokens].")
    return ids
