"""Trains a head within a time budget: first the engine writes or reads a text, and then the head learns from it."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

import torch

from aot import keys
from aot.draft.corpus import Corpus, Passage, batches, load_whole, save_whole
from aot.draft.head import WEIGHTS_FILE, Description
from aot.draft.learner import Learner
from aot.draft.workshop import workshop
from aot.draft.writing import LONGEST, Writer
from aot.origin import Opened
from aot.progress import clock, say
from runtime.engine import Engine
from runtime.errors import IngotError
from runtime.hardware import host_memory
from runtime.layout import EMBEDDING, HEAD
from runtime.template import Message

_WRITING_SHARE = 0.55  # Of the budget.
_SAVE_SECONDS = 60  # At most so much work is lost if the process is killed.
_FEWEST_PASSAGES = 4
_HELD_OUT_EVERY, _MOST_HELD_OUT = 30, 64
_MOST_PASSES = 12  # Over the text. More would only learn it by heart.
_BATCH, _WARM_UP = 1280, 20  # In tokens, and in steps.
_LEARNER_FILE = "learner.safetensors"


@dataclass(frozen=True)
class Report:
    model: str
    text_tokens: int
    writing_seconds: float
    learning_seconds: float
    passes: float
    acceptance: float  # Of a first guess,
    deeper_acceptance: float  # and of one after a right guess.
    held_out_tokens: int


def train(
    model: Opened,
    open_engine: Callable[[], Engine],
    text: str | list[list[Message]] | None,
    seconds: float,
    vocabulary_size: int,
    output: Path,
    force: bool,
) -> Report:
    with workshop(output, {"model": model.base.fingerprint, "text": text and keys.key(text)}, force) as work:
        corpus = Corpus(work)
        if corpus.passages:
            say(f"Going on with the unfinished run in {output}")
        if corpus.seconds < seconds * _WRITING_SHARE and not (work / _LEARNER_FILE).exists():
            _write(open_engine(), text, corpus, seconds * _WRITING_SHARE, work)
        if len(corpus.passages) < _FEWEST_PASSAGES:
            advice = "Raise --minutes" + ", or give more --text" * (text is not None)
            raise IngotError(f"The model has read only {corpus.tokens} tokens, too few to learn from. {advice}.")
        passages, held_out = _split(corpus.passages)
        embedding, head = (model.checkpoint.table(name, model.config) for name in (EMBEDDING, HEAD))
        learner = Learner(model.config, embedding, head, passages)
        left = max(seconds - corpus.seconds, seconds * (1 - _WRITING_SHARE) / 2)  # A lowered budget still leaves some.
        spent, passes = _learn(learner, passages, left, work / _LEARNER_FILE)
        vocabulary = sorted(learner.commonest[: vocabulary_size or None].tolist())
        measures = learner.acceptance(held_out, vocabulary)
        report = Report(model.row.model, corpus.tokens, corpus.seconds, spent, passes, *measures)
        config, tensors = learner.published(LONGEST)
        with (work / WEIGHTS_FILE).open("wb") as file:
            torch.save(tensors, file)
        Description(vocabulary if len(vocabulary) < model.config.vocab_size else None, asdict(report)).save(work)
        (work / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return report


def _write(engine: Engine, text: str | list[list[Message]] | None, corpus: Corpus, seconds: float, work: Path) -> None:
    """The states are held in memory, so they may take a quarter of it, and half of the free disk."""
    room = min(host_memory() // 4, shutil.disk_usage(work).free // 2) // (2 * engine.manifest.shape.hidden_size)
    writer, fresh, tokens, saved = (
        Writer(engine, len(corpus.passages)),
        list[Passage](),
        corpus.tokens,
        monotonic(),
    )

    def spent() -> float:
        return corpus.seconds + monotonic() - saved

    def is_enough() -> bool:
        return spent() >= seconds or tokens >= room

    with clock("Writing text" if text is None else "Reading text", seconds) as show:
        try:
            for passages in writer.run(writer.scripts(text), is_enough):
                fresh, tokens = fresh + passages, tokens + sum(len(each.tokens) for each in passages)
                show(spent(), f"{tokens:,} tokens")
                if fresh and monotonic() - saved > _SAVE_SECONDS:
                    whole, fresh = fresh, []
                    corpus.add(whole, monotonic() - saved)
                    saved = monotonic()
        finally:
            if fresh:
                corpus.add(fresh, monotonic() - saved)


def _split(passages: Sequence[Passage]) -> tuple[list[Passage], list[Passage]]:
    """Those to learn from, and those that are held out."""
    held = range(0, len(passages), max(_HELD_OUT_EVERY, len(passages) // _MOST_HELD_OUT))
    return [each for number, each in enumerate(passages) if number not in held], [passages[each] for each in held]


def _learn(learner: Learner, passages: list[Passage], seconds: float, file: Path) -> tuple[float, float]:
    """The rate falls to nothing as the time or the passes run out. Gives how much of each was used."""
    weights, total = learner.weights, sum(len(each.tokens) for each in passages)
    optimizer = torch.optim.AdamW(learner.groups(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    steps, spent, passes = _restore(weights, optimizer, file) if file.exists() else (0, 0.0, 0.0)
    saved = spent
    with clock("Learning", seconds) as show:
        try:
            for batch in batches(passages, _BATCH, steps):
                if (left := 1 - max(spent / seconds, passes / _MOST_PASSES)) <= 0:
                    return spent, passes
                began = monotonic()
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * min((steps + 1) / _WARM_UP, 1, left / 0.7)
                optimizer.zero_grad()
                (loss := learner.loss(batch)).backward()
                if torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
                    optimizer.step()
                steps, spent = steps + 1, spent + monotonic() - began
                passes += sum(len(each.tokens) for each in batch) / total
                show(spent, f"pass {passes:.1f}, loss {loss.item():.2f}")
                if spent - saved > _SAVE_SECONDS:
                    _save(weights, optimizer, (steps, saved := spent, passes), file)
        finally:
            _save(weights, optimizer, (steps, spent, passes), file)
    raise AssertionError("Batches have no end.")


def _save(
    weights: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, progress: tuple[int, float, float], file: Path
) -> None:
    tensors = {"progress": torch.tensor(progress, dtype=torch.float64), **weights}
    for name, weight in weights.items():
        tensors |= {f"{name}/{part}": value for part, value in optimizer.state[weight].items()}
    save_whole({name: each.detach().numpy() for name, each in tensors.items()}, file)


def _restore(
    weights: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, file: Path
) -> tuple[int, float, float]:
    tensors = {name: torch.from_numpy(each) for name, each in load_whole(file).items()}
    steps, spent, passes = tensors.pop("progress").tolist()
    for key, value in tensors.items():
        name, _, part = key.partition("/")
        if part:
            optimizer.state[weights[name]][part] = value
        else:
            weights[name].data.copy_(value)
    return int(steps), spent, passes
