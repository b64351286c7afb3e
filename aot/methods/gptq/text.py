"""The passages that weights are calibrated on. All have one length."""

from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration import passages
from aot.methods.saving import ResumeState
from aot.progress import counter, say
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

LENGTH = 512
_MAX_TRIES = 64  # Texts for each passage.
_SO_FAR = "written"  # In the resume state.


def size(spec: ModelSpec) -> tuple[int, int]:
    """Return the passages' count and length. A wide model has more correlations to estimate; an expert gets few."""
    count = 16 if spec.layers[0].mlp.intermediate_size <= 4096 else 32
    return count * (2 if spec.moe else 1), min(LENGTH, spec.max_position_embeddings)


def from_file(path: Path, tokenizer: Tokenizer | None, spec: ModelSpec) -> Tensor:
    count, length = size(spec)
    tokens = passages.check_tokens(passages.cut(path, tokenizer, count, length)[:, :length], path, spec)
    if len(tokens) < count:
        say(f"warning: {path} gives {tokens.numel():,} tokens. {count * length:,} would calibrate better.")
    return tokens


def with_builtin(tokens: Tensor, builtin: Tensor) -> Tensor:
    """Start up to a quarter of the passages with the built-in ones. Without them, other languages and code suffer."""
    rows, mixed = builtin[: len(tokens) // 4, : tokens.shape[1]], tokens.clone()
    mixed[: len(rows), : rows.shape[1]] = rows
    return mixed


def generate(build: Path, spec: ModelSpec, state: ResumeState) -> Tensor:
    """Generate chats and prose in turn. A passage starts with one, and as many more follow as it has room for.

    Each passage is saved as it ends, and those of an earlier try are kept.
    """
    count, length = size(spec)
    rows = state.read(_SO_FAR)["tokens"].tolist() if state.path(_SO_FAR).exists() else []
    row = list[int]()
    writer = passages.start_writer(build, spec, length, count // 2)
    writer.random.seed(len(rows))
    scripts = (each for chat in writer.scripts(None) for each in (chat, writer.prose()))
    with counter("Writing calibration text", count, len(rows), "passage") as progress:
        for ended in writer.run(islice(scripts, count * _MAX_TRIES), lambda: False):
            for each in ended:
                row += each.tokens.tolist()
                if len(row) >= length:
                    rows.append(row[:length])
                    row = []
                    progress.update()
                    if len(rows) == count:
                        return torch.tensor(rows)
                    state.write(_SO_FAR, {"tokens": torch.tensor(rows)})
    raise IngotError("The model ends every reply at once. Give --calibration a text file.")
