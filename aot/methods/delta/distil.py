"""Trains a delta's scales, and nothing else, until the compressed model predicts what the fine-tune does."""

import torch
from torch import Tensor

from aot.methods.delta.calibration import Passages
from aot.methods.delta.signs import compressed
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter

PASSAGES_PER_STEP = 2
_PASSAGES_AT_ONCE = 4
_RATE = 0.04  # On the logarithm of a scale, so that it suits deltas of any size.


class Teacher:
    """The fine-tune's predictions on some passages. What its head reads is kept, since that is far smaller."""

    @torch.no_grad()
    def __init__(self, model: ReferenceModel, passages: Passages) -> None:
        self._model, (self.tokens, self._start) = model, passages
        self._states = torch.cat(
            [model.hidden_states(each)[:, self._start :] for each in self.tokens.split(_PASSAGES_AT_ONCE)]
        )

    def divergence(self, student: ReferenceModel, rows: Tensor) -> Tensor:
        """Mean KL per token. A base is judged on the tokens that it has, and reads any others as its first."""
        tokens, shared = self.tokens[rows], min(each.spec.vocab_size for each in (student, self._model))
        states = student.hidden_states(tokens.where(tokens < shared, 0))[:, self._start :]
        expected, actual = (
            model.logits(each.flatten(0, 1))[:, :shared].log_softmax(-1)
            for model, each in [(self._model, self._states[rows]), (student, states)]
        )
        return torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)

    @torch.no_grad()
    def mean_divergence(self, student: ReferenceModel) -> float:
        batches = torch.arange(len(self.tokens)).split(_PASSAGES_AT_ONCE)
        return sum(self.divergence(student, each).item() * len(each) for each in batches) / len(self.tokens)


def distil(
    finetune: ReferenceModel, base: ReferenceModel, masks: Tensors, plain: Tensors, teacher: Teacher, steps: int
) -> Tensors:
    """Gives a scale for each row: the plain one, times a factor for its matrix and one of its own."""
    by_matrix = {name: torch.zeros((), requires_grad=True) for name in masks}
    by_row = {name: torch.zeros(mask.shape[1], requires_grad=True) for name, mask in masks.items()}
    optimizer = torch.optim.Adam([*by_matrix.values(), *by_row.values()], _RATE)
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
