"""Passages of calibration text: cutting them from a file, generating them, and evaluating a pruned model on them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.generation import MAX_SEQS, PassageWriter
from aot.checkpoint.tokenizer import read_tokenizer
from aot.model.reference import ReferenceModel
from aot.progress import counter
from runtime.engine.engine import Engine
from runtime.format.layout import HEAD
from runtime.format.manifest import TextSettings
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError, first_line
from runtime.system.files import read_text
from runtime.text.template import ChatTemplate
from runtime.text.tokenizing import bos_tokens, encode

MIN_PASSAGES = 4
MAX_CHARACTERS = 1_000_000  # Of a file. They hold more passages than any calibration takes.
_CACHE_BYTES, _REFERENCE_CACHE_BYTES = 2**30, 2**31  # For the keys and values of passages generated at once.
_MAX_LENGTH = 256  # Tokens in a passage that pruning is calibrated on.
MAX_HELD_OUT = 8  # Passages.


class Passage(NamedTuple):
    tokens: Sequence[int]
    prompt_length: int  # An evaluation does not score these tokens, and thresholds leave them dense.


def padded_tokens(passages: Sequence[Passage]) -> tuple[Tensor, Tensor]:
    """Return the tokens as `[passages, tokens]`, and a mask of those that are not padding."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.tokens) for each in passages], batch_first=True)
    return tokens, torch.arange(tokens.shape[1]) < torch.tensor([[len(each.tokens)] for each in passages])


def check_inputs(name: str, x: Tensor) -> None:
    if not torch.stack(x.aminmax()).isfinite().all():
        raise IngotError(f"The inputs of {name} are not finite. Download the checkpoint again.")


def compare_states(model: ReferenceModel, evaluated: Sequence[Passage], states: Tensor) -> tuple[float, float]:
    """Return the mean KL and the top-1 agreement after the prompts. `states` holds pruned passages, then dense ones."""
    model = model.replacing({HEAD: model.tensors[HEAD].float()})
    count, kl, agreed = 0, 0.0, 0
    for passage, *pair in zip(evaluated, *states.chunk(2), strict=True):
        pruned, dense = (
            model.logits(each[passage.prompt_length : len(passage.tokens)]).log_softmax(1) for each in pair
        )
        kl += float((dense.exp() * (dense - pruned)).sum())
        agreed += int((pruned.argmax(1) == dense.argmax(1)).sum())
        count += len(pruned)
    return max(kl / count, 0), agreed / count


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
    return torch.tensor([bos_tokens(tokenizer) + tokens[at : at + length] for at in starts])


def check_tokens(tokens: Tensor, path: Path, spec: ModelSpec) -> Tensor:
    if len(strays := tokens[(tokens < 0) | (tokens >= spec.vocab_size)]):
        raise IngotError(f"{path} has the token {strays[0]}, but the model's run from 0 to {spec.vocab_size - 1}.")
    return tokens


def start_writer(build: Path, spec: ModelSpec, length: int, streams: int = MAX_SEQS, **options: Any) -> PassageWriter:
    """Load a build, with any of the engine's `options`, to generate passages of up to `length` tokens."""
    stream_bytes = length * 2 * spec.kv_numbers_per_token + 2 * 4 * spec.recurrent_numbers
    streams = min(max(_CACHE_BYTES // stream_bytes, 1), streams)
    return PassageWriter(Engine(build, cache_slots=streams * length, window=length, **options), 0, streams)


@torch.no_grad()
def sample_from_reference(
    model: ReferenceModel, tokenizer: Tokenizer | None, text: TextSettings, count: int, length: int
) -> tuple[Tensor, int]:
    """Generate `[passages, tokens]` with no build. Also return the position of the first logits after the prompt."""
    prompt = [0]
    if tokenizer:  # A chat model is given its template up to the user's first word, and writes both sides of a chat.
        chat = ChatTemplate(text).before_user_text() if text.chat_template else ""
        prompt = encode(tokenizer, chat.rstrip(" "), add_special=not chat) or text.stop_tokens[:1] or prompt
    row_bytes = 4 * (model.spec.kv_numbers_per_token * (len(prompt) + length) + model.spec.recurrent_numbers)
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


def from_file(path: Path, folder: Path, spec: ModelSpec, max_count: int) -> list[Passage]:
    """Read plain text, with the tokenizer in `folder`, or the token ids in a .npy file."""
    length = _length(spec)
    if path.suffix.lower() == ".npy":
        rows = torch.from_numpy(np.array(_token_ids(path)[:max_count, :length], np.int64))
    else:
        rows = cut(path, read_tokenizer(folder), max_count, length)[:, :length]
    return _with_prompts(check_tokens(rows, path, spec).tolist())


def at_random(spec: ModelSpec, count: int) -> list[Passage]:
    return _with_prompts(np.random.default_rng(0).integers(spec.vocab_size, size=(count, _length(spec))).tolist())


def generate(build: Path, spec: ModelSpec, count: int, device: str | None, threads: int | None) -> list[Passage]:
    writer = start_writer(build, spec, _length(spec), device=device, threads=threads)
    passages: list[Passage] = []
    with counter("Writing calibration text", count) as progress:
        for ended in writer.run(islice(writer.scripts(None), count), lambda: False):
            passages += [Passage(each.tokens.tolist(), each.reply_start) for each in ended if each.reply_start]
            progress.update(len(ended))
    if not passages:
        raise IngotError("The model ends every reply at once. Give --calibration a text file.")
    return passages


def split_held_out(passages: Sequence[Passage], count: int) -> tuple[list[Passage], list[Passage]]:
    """Return at most `count` passages to calibrate on, and the rest, from all over the text, to evaluate on."""
    spare = max(0, len(passages) - count)
    held_out = {(2 * number + 1) * len(passages) // (2 * spare) for number in range(spare)}
    return [each for at, each in enumerate(passages) if at not in held_out], [passages[at] for at in sorted(held_out)]


def _length(spec: ModelSpec) -> int:
    return min(_MAX_LENGTH, spec.max_position_embeddings)


def _with_prompts(rows: Iterable[list[int]]) -> list[Passage]:
    """Take the first quarter of each row as its prompt."""
    return [Passage(each, len(each) // 4) for each in rows]


def _token_ids(path: Path) -> np.memmap:
    try:
        ids = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A foreign header can make NumPy's parser raise anything.
        raise IngotError(f"Cannot read {path} as a NumPy array ({first_line(error)}). Save it with np.save.") from error
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
        raise IngotError(f"{path} holds {ids.dtype} {list(ids.shape)}. Give whole numbers, as [passages, tokens].")
    return ids
