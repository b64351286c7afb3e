"""The model that a delta's signs and scales make, and the distillation of those scales from the fine-tune."""

import torch
from torch import Tensor

from aot.methods.delta.signs import compressed
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter

PASSAGES_PER_STEP = 2
_PASSAGES_AT_ONCE = 4
_LEARNING_RATE = 0.04  # On the logarithm of a scale, so that it suits deltas of any size.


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
