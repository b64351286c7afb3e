"""The passages that weights are calibrated on. All have one length."""

from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration import passages
from aot.methods.gptq.journal import Journal
from aot.progress import counter, say
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

LENGTH = 512
_MOST_TRIES = 64  # Texts for each passage.
_SO_FAR = "written"  # In the journal.


def size(spec: ModelSpec) -> tuple[int, int]:
    """Passages, and the tokens in each. A wide model has more correlations to estimate, and an expert gets few."""
    count = 16 if spec.layers[0].mlp.intermediate_size <= 4096 else 32
    return count * (2 if spec.moe else 1), min(LENGTH, spec.max_position_embeddings)


def from_file(path: Path, tokenizer: Tokenizer | None, spec: ModelSpec) -> Tensor:
    count, length = size(spec)
    tokens = passages.check_tokens(passages.cut(path, tokenizer, count, length)[:, :length], path, spec)
    if len(tokens) < count:
        say(f"warning: {path} gives {tokens.numel():,} tokens. {count * length:,} would calibrate better.")
    return tokens


def written(build: Path, spec: ModelSpec, journal: Journal) -> Tensor:
    """Chats and prose take turns. A passage starts with one, and as many more follow as it has room for.

    Each passage is saved in the journal as it ends, and those of an earlier try are kept.
    """
    count, length = size(spec)
    rows = journal.read(_SO_FAR)["tokens"].tolist() if journal.path(_SO_FAR).exists() else []
    row = list[int]()
    writer = passages.start_writer(build, spec, length, count // 2)
    writer.seed(len(rows))
    scripts = (each for chat in writer.scripts(None) for each in (chat, writer.prose()))
    with counter("Writing calibration text", count, len(rows), "passage") as progress:
        for ended in writer.run(islice(scripts, count * _MOST_TRIES), lambda: False):
            for each in ended:
                if len(row := row + each.tokens.tolist()) >= length:
                    rows, row = [*rows, row[:length]], []
                    progress.update()
                    if len(rows) == count:
                        return torch.tensor(rows)
                    journal.write(_SO_FAR, {"tokens": torch.tensor(rows)})
    raise IngotError("The model ends every reply at once. Give --calibration a text file.")
