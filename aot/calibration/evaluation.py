"""Judges a pruned model against the whole one, on passages that have a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aot.model.reference import Tensors
from runtime.format.layout import HEAD


class Passage(NamedTuple):
    tokens: Sequence[int]
    prompt_length: int  # When it is judged, these tokens are dense.


def padded_tokens(passages: Sequence[Passage]) -> tuple[Tensor, Tensor]:
    """`[passages, tokens]`, and which of those are not padding."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.tokens) for each in passages], batch_first=True)
    return tokens, torch.arange(tokens.shape[1]) < torch.tensor([[len(each.tokens)] for each in passages])


def compare(tensors: Tensors, judged: Sequence[Passage], pruned: Tensor, whole: Tensor) -> tuple[float, float]:
    """From the passages' states: the mean KL after their prompts, and how often the likeliest token is the same."""
    head, count, kl, agreed = tensors[HEAD].float(), 0, 0.0, 0
    for passage, *states in zip(judged, pruned, whole, strict=True):
        ours, theirs = ((each[passage.prompt_length : len(passage.tokens)] @ head.T).log_softmax(1) for each in states)
        kl += float((theirs.exp() * (theirs - ours)).sum())
        count, agreed = count + len(ours), agreed + int((ours.argmax(1) == theirs.argmax(1)).sum())
    return max(kl / count, 0), agreed / count
