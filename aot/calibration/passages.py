"""Passages of calibration text: cutting them from a file, generating them, and evaluating a pruned model on them."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.generation import STREAMS, Writer
from aot.model.reference import ReferenceModel
from aot.progress import counter
from runtime.engine.engine import Engine
from runtime.format.manifest import TextSettings
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import read_text
from runtime.text.template import ChatTemplate
from runtime.text.tokenizing import encode, text_start

MIN_PASSAGES = 4
MAX_CHARACTERS = 1_000_000  # Of a file. They hold more passages than any calibration takes.
_CACHE_BYTES, _REFERENCE_CACHE_BYTES = 2**30, 2**31  # For the keys and values of passages generated at once.


def cut(path: Path, tokenizer: Tokenizer | None, max_count: int, length: int) -> Tensor:
    """Return `[passages, tokens]`, spread evenly over the file. Each has `length` tokens after any BOS token."""
    text = read_text(path, MAX_CHARACTERS)
    if not tokenizer:
        raise IngotError(f"There is no tokenizer to read {path} with. Use --calibration auto.")
    tokens = encode(tokenizer, text)
    if (available := len(tokens) // length) < MIN_PASSAGES:
        needed = MIN_PASSAGES * length
        raise IngotError(f"{path} has {len(tokens)} tokens. Give at least {needed}, or use --calibration auto.")
    count = min(available, max_count)
    starts = (number * available // count * length for number in range(count))
    return torch.tensor([text_start(tokenizer) + tokens[at : at + length] for at in starts])


def check_tokens(tokens: Tensor, path: Path, spec: ModelSpec) -> Tensor:
    if len(strays := tokens[(tokens < 0) | (tokens >= spec.vocab_size)]):
        raise IngotError(f"{path} has the token {strays[0]}, but the model's run from 0 to {spec.vocab_size - 1}.")
    return tokens


def start_writer(build: Path, spec: ModelSpec, length: int, streams: int = STREAMS, **options: Any) -> Writer:
    """Load a build, with any of the engine's `options`, to generate passages of up to `length` tokens."""
    stream_bytes = length * 2 * spec.kv_numbers_per_token
    streams = min(max(_CACHE_BYTES // stream_bytes, 1), streams)
    return Writer(Engine(build, cache_slots=streams * length, window=length, **options), 0, streams)


@torch.no_grad()
def sample_from_reference(
    model: ReferenceModel, tokenizer: Tokenizer | None, text: TextSettings, count: int, length: int
) -> tuple[Tensor, int]:
    """Generate `[passages, tokens]` with no build. Also return the position of the first logits after the prompt."""
    prompt = [0]
    if tokenizer:  # A chat model is given its template up to the user's first word, and writes both sides of a chat.
        chat = ChatTemplate(text).before_question() if text.chat_template else ""
        prompt = encode(tokenizer, chat.rstrip(" "), add_special=not chat) or text.stop_tokens[:1] or prompt
    row_bytes = 4 * model.spec.kv_numbers_per_token * (len(prompt) + length)
    tokens = torch.tensor([prompt + [0] * length] * count)
    batches = tokens.split(max(1, _REFERENCE_CACHE_BYTES // row_bytes))
    generator = torch.Generator().manual_seed(0)
    with counter("Writing calibration text", len(batches) * length) as progress:
        for batch in batches:
            decoder = ReferenceModel(model.spec, model.tensors, past={})
            new = batch[:, : len(prompt)]
            for position in range(len(prompt), tokens.shape[1]):
                cumulative = model.logits(decoder.hidden_states(new)[:, -1]).softmax(-1).cumsum(-1)
                new = torch.searchsorted(cumulative, torch.rand(len(batch), 1, generator=generator))
                batch[:, position, None] = new.clamp_(max=model.spec.vocab_size - 1)
                progress.update()
    return tokens, len(prompt) - 1
