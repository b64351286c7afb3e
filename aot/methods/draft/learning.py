"""The optimiser's loop, which can stop at any step and go on from a file."""

from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from aot.calibration.generation import Passage
from aot.methods.draft.corpus import SAVE_SECONDS, batches, load_whole, save_whole
from aot.methods.draft.learner import Learner
from aot.progress import clock

_MOST_PASSES = 12  # Over the text. More would only learn it by heart.
_BATCH, _WARM_UP = 1280, 20  # In tokens, and in steps.
_FALLING = 0.7  # The last share of a run, over which the rates fall to nothing.


class Used(NamedTuple):
    steps: float = 0
    seconds: float = 0.0
    passes: float = 0.0


def learn(learner: Learner, passages: list[Passage], seconds: float, file: Path) -> Used:
    """Until the time or the passes run out."""
    total = sum(len(each.tokens) for each in passages)
    optimizer = torch.optim.AdamW(learner.groups(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    used = saved = _restore(learner, optimizer, file) if file.exists() else Used()
    source = batches(passages, _BATCH, int(used.steps))
    with clock("Learning", seconds) as show:
        try:
            while (left := 1 - max(used.seconds / seconds, used.passes / _MOST_PASSES)) > 0:
                began, batch = monotonic(), next(source)
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * min((used.steps + 1) / _WARM_UP, 1, left / _FALLING)
                optimizer.zero_grad()
                (loss := learner.loss(batch)).backward()
                if torch.nn.utils.clip_grad_norm_(learner.weights.values(), 1.0).isfinite():
                    optimizer.step()
                share = sum(len(each.tokens) for each in batch) / total
                used = Used(used.steps + 1, used.seconds + monotonic() - began, used.passes + share)
                show(used.seconds, f"pass {used.passes:.1f}, loss {loss.item():.2f}")
                if used.seconds - saved.seconds > SAVE_SECONDS:
                    _save(learner, optimizer, saved := used, file)
        finally:
            _save(learner, optimizer, used, file)
    return used


def _save(learner: Learner, optimizer: torch.optim.Optimizer, used: Used, file: Path) -> None:
    tensors = {"progress": torch.tensor(used, dtype=torch.float64), **learner.weights}
    for name, weight in learner.weights.items():
        tensors |= {f"{name}/{part}": value for part, value in optimizer.state[weight].items()}
    save_whole({name: each.detach().numpy() for name, each in tensors.items()}, file)


def _restore(learner: Learner, optimizer: torch.optim.Optimizer, file: Path) -> Used:
    tensors = {name: torch.from_numpy(each) for name, each in load_whole(file).items()}
    used = Used(*tensors.pop("progress").tolist())
    for key, value in tensors.items():
        name, _, part = key.partition("/")
        if part:
            optimizer.state[learner.weights[name]][part] = value
        else:
            learner.weights[name].data.copy_(value)
    return used
