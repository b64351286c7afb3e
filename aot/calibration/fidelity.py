"""How far a compiled build is from the float model, on chunks of a text. They are scored as `llama-perplexity` does."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from aot.calibration.passages import MOST_CHARACTERS, check_tokens
from aot.checkpoint.origin import Opened
from aot.model.reference import ReferenceModel
from aot.model.tensors import CheckpointTensors
from aot.progress import counter
from runtime.engine.engine import Engine
from runtime.format.layout import HEAD
from runtime.system.errors import IngotError
from runtime.system.files import read_text
from runtime.text.tokenizing import encode, text_start

_TOKENS_AT_ONCE = 4096  # Each such batch reads the float model's weights once.


@dataclass(frozen=True)
class Fidelity:
    tokens: int  # That were scored.
    perplexity: float
    float_perplexity: float
    kl: float  # The mean for a token, from the float model, in nats,
    kl_error: float  # and its standard error, were tokens independent.
    top_1_agreement: float


def read_chunks(path: Path, engine: Engine, most: int, length: int) -> Tensor:
    """From the file's start. Any token that opens a text takes each chunk's first place."""
    if not (tokenizer := engine.prompts.tokenizer):
        raise IngotError(f"{engine.manifest.model} has no tokenizer to read {path} with. Use a model that has one.")
    opening = text_start(tokenizer)
    tokens = opening + encode(tokenizer, read_text(path, MOST_CHARACTERS))
    if not (count := min(most, len(tokens) // length)):
        raise IngotError(f"{path} has {len(tokens)} tokens. Give at least {length}, or a smaller --context.")
    chunks = torch.tensor(tokens[: count * length]).view(count, length)
    chunks[:, : len(opening)] = torch.tensor(opening)
    return chunks


@torch.no_grad()
def measure(engine: Engine, reference: Opened, chunks: Tensor, path: Path) -> Fidelity:
    """The first half of a chunk is only context. A build with thresholds prunes the rest, as it would a reply."""
    spec, length = reference.spec, chunks.shape[1]
    network, scored, rows = (
        ReferenceModel(spec, CheckpointTensors(spec, reference.checkpoint)),
        slice(length // 2, length - 1),
        [],
    )
    batches, head = check_tokens(chunks, path, spec).split(max(1, _TOKENS_AT_ONCE // length)), network.tensors[HEAD]
    with counter("Scoring", len(chunks), unit="chunk") as progress:
        for batch in batches:
            for chunk, states in zip(batch, network.hidden_states(batch), strict=True):
                logits = torch.from_numpy(engine.logits(chunk.tolist(), generated=length - scored.start))
                ours, theirs = logits[scored].log_softmax(1), (states[scored] @ head.float().T).log_softmax(1)
                surprises = [-each.gather(1, chunk[1:][scored, None])[:, 0] for each in (ours, theirs)]
                agreed = (ours.argmax(1) == theirs.argmax(1)).float()
                rows.append(torch.stack([*surprises, (theirs.exp() * (theirs - ours)).sum(1), agreed], 1))
                progress.update()
    scores = torch.cat(rows).double()
    (own, exact, kl, agreement), spread = scores.mean(0).tolist(), float(scores[:, 2].std())
    return Fidelity(len(scores), math.exp(own), math.exp(exact), max(kl, 0), spread / len(scores) ** 0.5, agreement)
