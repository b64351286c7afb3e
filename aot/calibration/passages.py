"""The text that every calibration reads: cut from a file, or written by a build of the model."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.generation import STREAMS, Writer
from runtime.engine.engine import Engine
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import read_text
from runtime.text.tokenizing import encode, text_start

FEWEST_PASSAGES = 4
MOST_CHARACTERS = 1_000_000  # Of a file. They hold more passages than any calibration takes.
_CACHE_BYTES = 2**30  # For the keys and values of the passages that are written at once.


def cut(path: Path, tokenizer: Tokenizer | None, most: int, length: int) -> Tensor:
    """`[passages, tokens]`, spread evenly over the file. Any token that opens a text is added to each."""
    text = read_text(path, MOST_CHARACTERS)
    if not tokenizer:
        raise IngotError(f"There is no tokenizer to read {path} with. Use --calibration auto.")
    opening, tokens = text_start(tokenizer), encode(tokenizer, text)
    if (count := len(tokens) // length) < FEWEST_PASSAGES:
        raise IngotError(
            f"{path} has {len(tokens)} tokens. Give at least {FEWEST_PASSAGES * length}, or use --calibration auto."
        )
    starts = (number * count // min(count, most) * length for number in range(min(count, most)))
    return torch.tensor([opening + tokens[at : at + length] for at in starts])


def check_tokens(tokens: Tensor, path: Path, spec: ModelSpec) -> Tensor:
    if len(strays := tokens[(tokens < 0) | (tokens >= spec.vocab_size)]):
        raise IngotError(f"{path} has the token {strays[0]}, but the model's run from 0 to {spec.vocab_size - 1}.")
    return tokens


def start_writer(
    build: Path, spec: ModelSpec, length: int, most_streams: int = STREAMS, **engine_options: Any
) -> Writer:
    """For passages of up to `length` tokens."""
    each_stream = length * 2 * spec.kv_numbers_per_token
    streams = min(max(_CACHE_BYTES // each_stream, 1), most_streams)
    return Writer(Engine(build, cache_slots=streams * length, window=length, **engine_options), 0, streams)
