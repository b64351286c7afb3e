"""Evaluates a pruned model against the dense one, on passages that have a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aot.model.reference import Tensors
from runtime.format.layout import HEAD
from runtime.system.errors import IngotError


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


def compare(tensors: Tensors, evaluated: Sequence[Passage], states: Tensor) -> tuple[float, float]:
    """Return the mean KL and the top-1 agreement after the prompts. `states` holds pruned passages, then dense ones."""
    head = tensors[HEAD].float()
    count, kl, agreed = 0, 0.0, 0
    for passage, *pair in zip(evaluated, *states.chunk(2), strict=True):
        pruned, dense = ((each[passage.prompt_length : len(passage.tokens)] @ head.T).log_softmax(1) for each in pair)
        kl += float((dense.exp() * (dense - pruned)).sum())
        agreed += int((pruned.argmax(1) == dense.argmax(1)).sum())
        count += len(pruned)
    return max(kl / count, 0), agreed / count
