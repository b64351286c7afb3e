"""The optimizer's loop, which can stop at any step and resume from a file."""

from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from aot.calibration.generation import Passage
from aot.methods.draft.corpus import SAVE_SECONDS, batches, load_tensors
from aot.methods.draft.learner import Learner
from aot.methods.gptq.journal import save_tensors
from aot.progress import clock

_MAX_EPOCHS = 12  # More would only memorize the text.
_BATCH_TOKENS, _WARM_UP_STEPS = 1280, 20
_DECAY_SHARE = 0.7  # The last share of a run, over which the rates fall to nothing.


class _BudgetUsed(NamedTuple):
    steps: float = 0
    seconds: float = 0.0
    passes: float = 0.0


def optimize(trainable: Learner, passages: list[Passage], seconds: float, file: Path) -> _BudgetUsed:
    """Train until the time or the epochs run out, resuming from `file` if it exists."""
    total = sum(len(each.tokens) for each in passages)
    optimizer = torch.optim.AdamW(trainable.param_groups(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    used = saved = _restore(trainable, optimizer, file) if file.exists() else _BudgetUsed()
    source = batches(passages, _BATCH_TOKENS, int(used.steps))
    with clock("Learning", seconds) as show:
        try:
            while (left := 1 - max(used.seconds / seconds, used.passes / _MAX_EPOCHS)) > 0:
                began = monotonic()
                batch = next(source)
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * min((used.steps + 1) / _WARM_UP_STEPS, 1, left / _DECAY_SHARE)
                optimizer.zero_grad()
                loss = trainable.loss(batch)
                loss.backward()
                if torch.nn.utils.clip_grad_norm_(trainable.weights.values(), 1.0).isfinite():
                    optimizer.step()
                share = sum(len(each.tokens) for each in batch) / total
                used = _BudgetUsed(used.steps + 1, used.seconds + monotonic() - began, used.passes + share)
                show(used.seconds, f"pass {used.passes:.1f}, loss {loss.item():.2f}")
                if used.seconds - saved.seconds > SAVE_SECONDS:
                    _save(trainable, optimizer, used, file)
                    saved = used
        finally:
            _save(trainable, optimizer, used, file)
    return used


def _save(trainable: Learner, optimizer: torch.optim.Optimizer, used: _BudgetUsed, file: Path) -> None:
    tensors = {"progress": torch.tensor(used, dtype=torch.float64), **trainable.weights}
    for name, weight in trainable.weights.items():
        tensors |= {f"{name}/{part}": value for part, value in optimizer.state[weight].items()}
    save_tensors(tensors, file)


def _restore(trainable: Learner, optimizer: torch.optim.Optimizer, file: Path) -> _BudgetUsed:
    tensors = {name: torch.from_numpy(each) for name, each in load_tensors(file).items()}
    used = _BudgetUsed(*tensors.pop("progress").tolist())
    for key, value in tensors.items():
        name, _, part = key.partition("/")
        if part:
            optimizer.state[trainable.weights[name]][part] = value
        else:
            trainable.weights[name].data.copy_(value)
    return used
