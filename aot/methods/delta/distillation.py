"""The model that a delta's signs and scales make, and the distillation of those scales from the fine-tune."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter
from runtime.format.layout import GROUP

_BYTE_SIGNS = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1
PASSAGES_PER_STEP = 2
_PASSAGES_AT_ONCE = 4
_LEARNING_RATE = 0.04  # On the logarithm of a scale, so that it suits deltas of any size.


def pack_signs(difference: Tensor) -> Tensor:
    """Pack the signs of `[rows, inputs]` as BitDelta's mask, int32 `[inputs / 32, rows]`. Zero counts as positive."""
    bits = functional.pad(difference >= 0, (0, -difference.shape[1] % GROUP)).unflatten(1, (-1, 8)).to(torch.uint8)
    return (bits << torch.arange(8, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).view(torch.int32).T


def unpack_signs(mask: Tensor, inputs: int) -> Tensor:
    packed = mask.T.contiguous().view(torch.uint8)
    return _BYTE_SIGNS.index_select(0, packed.flatten().int()).view(len(packed), -1)[:, :inputs]


class _CompressedMatmul(torch.autograd.Function):
    """Computes `x @ (weight + scales * signs).T`, and keeps only packed signs for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, scales: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        context.save_for_backward(x, scales, weight, mask)
        return x @ unpack_signs(mask, x.shape[-1]).mul_(scales[:, None]).add_(weight).T

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, scales, weight, mask = context.saved_tensors
        signs = unpack_signs(mask, x.shape[-1])
        by_row = (x @ signs.T).mul_(gradients[0]).flatten(0, -2).sum(0)
        return gradients[0] @ signs.mul_(scales[:, None]).add_(weight), by_row, None, None


def compressed(finetune: ReferenceModel, base: ReferenceModel, masks: Tensors, scales: Tensors) -> ReferenceModel:
    """Return the fine-tune with the base's projections plus scaled signs. `scales` is read at each call."""

    def matmul(name: str, x: Tensor) -> Tensor:
        if name not in masks:  # A router.
            return x @ finetune.tensors[f"{name}.weight"].float().T
        weight = base.tensors[f"{name}.weight"]
        y: Tensor = _CompressedMatmul.apply(x, scales[name].expand(len(weight)), weight, masks[name])
        return y

    return ReferenceModel(finetune.spec, finetune.tensors, matmul)


class Teacher:
    """The fine-tune's predictions from position `start` on, kept as hidden states, which are smaller than logits."""

    @torch.no_grad()
    def __init__(self, model: ReferenceModel, tokens: Tensor, start: int) -> None:
        self._model, self.tokens, self._start = model, tokens, start
        self._states = torch.cat([model.hidden_states(each)[:, start:] for each in tokens.split(_PASSAGES_AT_ONCE)])

    def divergence(self, student: ReferenceModel, rows: Tensor) -> Tensor:
        """Return the mean KL per token over the shared vocabulary. A base reads a token that it lacks as token 0."""
        shared = min(student.spec.vocab_size, self._model.spec.vocab_size)
        tokens = self.tokens[rows]
        states = student.hidden_states(tokens.where(tokens < shared, 0))[:, self._start :]
        expected = self._model.logits(self._states[rows].flatten(0, 1))[:, :shared].log_softmax(-1)
        actual = student.logits(states.flatten(0, 1))[:, :shared].log_softmax(-1)
        return torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)

    @torch.no_grad()
    def mean_divergence(self, student: ReferenceModel) -> float:
        batches = torch.arange(len(self.tokens)).split(_PASSAGES_AT_ONCE)
        return sum(self.divergence(student, each).item() * len(each) for each in batches) / len(self.tokens)


def distil(
    finetune: ReferenceModel, base: ReferenceModel, masks: Tensors, plain: Tensors, teacher: Teacher, steps: int
) -> Tensors:
    """Train a scale for each row, and nothing else: the plain one times a factor for its matrix and its own."""
    by_matrix = {name: torch.zeros((), requires_grad=True) for name in masks}
    by_row = {name: torch.zeros(mask.shape[1], requires_grad=True) for name, mask in masks.items()}
    optimizer = torch.optim.Adam([*by_matrix.values(), *by_row.values()], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def scales() -> Tensors:
        return {name: each * (by_matrix[name] + by_row[name]).exp() for name, each in plain.items()}

    with counter("Distilling", steps) as progress:
        for rows in (torch.arange(steps * PASSAGES_PER_STEP) % len(teacher.tokens)).split(PASSAGES_PER_STEP):
            optimizer.zero_grad()
            teacher.divergence(compressed(finetune, base, masks, scales()), rows).backward()
            optimizer.step()
            schedule.step()
            progress.update()
    with torch.no_grad():
        return scales()
