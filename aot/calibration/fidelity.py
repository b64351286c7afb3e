"""Measures how far a build is from the float model, on chunks of a text that are scored as `llama-perplexity` does."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from aot.calibration.passages import MAX_CHARACTERS, check_tokens
from aot.checkpoint.source_model import SourceModel
from aot.model.reference import ReferenceModel
from aot.model.tensors import CheckpointTensors
from aot.progress import counter
from runtime.engine.engine import Engine
from runtime.format.layout import HEAD
from runtime.system.errors import IngotError
from runtime.system.files import read_text
from runtime.text.tokenizing import bos_tokens, encode

_TOKENS_AT_ONCE = 4096  # Each such batch reads the float model's weights once.


@dataclass(frozen=True)
class Fidelity:
    tokens: int  # That were scored.
    perplexity: float
    float_perplexity: float
    kl: float  # The mean for a token, from the float model, in nats,
    kl_error: float  # and its standard error, were tokens independent.
    top_1_agreement: float


def read_chunks(path: Path, engine: Engine, max_count: int, length: int) -> Tensor:
    """Return `[chunks, length]` from the file's start. Any BOS token replaces each chunk's first token."""
    if not (tokenizer := engine.prompts.tokenizer):
        raise IngotError(f"{engine.manifest.model} has no tokenizer to read {path} with. Use a model that has one.")
    bos = bos_tokens(tokenizer)
    tokens = bos + encode(tokenizer, read_text(path, MAX_CHARACTERS))
    if not (count := min(max_count, len(tokens) // length)):
        raise IngotError(f"{path} has {len(tokens)} tokens. Give at least {length}, or a smaller --context.")
    chunks = torch.tensor(tokens[: count * length]).view(count, length)
    chunks[:, : len(bos)] = torch.tensor(bos)
    return chunks


@torch.no_grad()
def measure(engine: Engine, reference: SourceModel, chunks: Tensor, path: Path) -> Fidelity:
    """Score the second half of each chunk. A build with thresholds prunes that half, as it would a reply."""
    spec, length = reference.spec, chunks.shape[1]
    model = ReferenceModel(spec, CheckpointTensors(spec, reference.checkpoint))
    model = model.replacing({HEAD: model.tensors[HEAD]})
    scored = slice(length // 2, length - 1)
    rows = []
    with counter("Scoring", len(chunks), unit="chunk") as progress:
        for batch in check_tokens(chunks, path, spec).split(max(1, _TOKENS_AT_ONCE // length)):
            for chunk, states in zip(batch, model.hidden_states(batch), strict=True):
                logits = torch.from_numpy(engine.logits(chunk.tolist(), generated=length - scored.start))
                ours, theirs = logits[scored].log_softmax(1), model.logits(states[scored]).log_softmax(1)
                losses = [-each.gather(1, chunk[1:][scored, None])[:, 0] for each in (ours, theirs)]
                agreed = (ours.argmax(1) == theirs.argmax(1)).float()
                rows.append(torch.stack([*losses, (theirs.exp() * (theirs - ours)).sum(1), agreed], 1))
                progress.update()
    scores = torch.cat(rows).double()
    loss, float_loss, kl, agreement = scores.mean(0).tolist()
    kl_error = float(scores[:, 2].std()) / len(scores) ** 0.5
    return Fidelity(len(scores), math.exp(loss), math.exp(float_loss), max(kl, 0), kl_error, agreement)
