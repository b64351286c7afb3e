"""Trains a head within a time budget, resumably: the engine generates or prefills text, and the head learns it."""

import json
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from aot.cache import keys
from aot.calibration.generation import MAX_TOKENS, PassageWriter, RecordedPassage, TrainingText
from aot.checkpoint.source_model import SourceModel
from aot.methods.draft.head import WEIGHTS_FILE, HeadMetadata
from aot.methods.draft.trainable import TrainableHead, learning_device
from aot.methods.draft.training_dir import training_dir
from aot.methods.saving import save_tensors
from aot.progress import clock, say
from runtime.engine.engine import Engine
from runtime.format.layout import EMBEDDING, HEAD
from runtime.system.errors import IngotError
from runtime.system.hardware import host_memory

SAVE_SECONDS = 60  # At most so much work is lost if the process is killed.
_MAX_EPOCHS = 12  # More would only memorize the text.
_BATCH_TOKENS, _WARM_UP_STEPS = 1280, 20
_DECAY_SHARE = 0.7  # The last share of a run, over which the rates fall to nothing.
_WRITING_SHARE = 0.55  # Of the budget.
_MIN_PASSAGES = 4
_HELD_OUT_EVERY, _MAX_HELD_OUT = 30, 64
_OPTIMIZER_FILE = "learner.safetensors"


def load_tensors(path: Path) -> dict[str, NDArray[np.generic]]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise IngotError(f"{path} is damaged. Remove it, and run the command again to go on.") from error


class Corpus:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.passages: list[RecordedPassage] = []
        self.seconds = 0.0  # That making them took.
        paths = sorted(folder.glob("[0-9]*.safetensors"))
        self._next_shard = int(paths[-1].stem) + 1 if paths else 0
        for shard in map(load_tensors, paths):
            ends = np.cumsum(shard["lengths"])[:-1]
            tokens, states = (np.split(shard[name], ends) for name in ("tokens", "states"))
            self.passages += map(RecordedPassage, tokens, states, shard["reply_starts"].tolist())
            self.seconds += shard["seconds"].item()

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.passages)

    def add(self, passages: Sequence[RecordedPassage], seconds: float) -> None:
        tokens, states, starts = zip(*passages, strict=True)
        shard = {"tokens": np.concatenate(tokens), "states": np.concatenate(states), "reply_starts": np.array(starts)}
        shard |= {"lengths": np.array([len(each) for each in tokens]), "seconds": np.array([seconds])}
        path = self._folder / f"{self._next_shard:05}.safetensors"
        save_tensors({name: torch.from_numpy(each) for name, each in shard.items()}, path)
        self._next_shard += 1
        self.passages += passages
        self.seconds += seconds


def batches(passages: Sequence[RecordedPassage], size: int, seed: int) -> Iterator[list[RecordedPassage]]:
    """Yield batches without end. Each has about `size` tokens, in passages of much the same length."""
    shuffler = random.Random(seed)
    while True:
        groups, tokens = list[list[RecordedPassage]](), size
        for passage in sorted(passages, key=lambda each: len(each.tokens) * shuffler.uniform(0.97, 1.03)):
            if tokens >= size:
                groups.append([])
                tokens = 0
            groups[-1].append(passage)
            tokens += len(passage.tokens)
        shuffler.shuffle(groups)
        yield from groups


class _BudgetUsed(NamedTuple):
    steps: float = 0
    seconds: float = 0.0
    passes: float = 0.0


def optimize(trainable: TrainableHead, passages: list[RecordedPassage], seconds: float, file: Path) -> _BudgetUsed:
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


def _save(trainable: TrainableHead, optimizer: torch.optim.Optimizer, used: _BudgetUsed, file: Path) -> None:
    tensors = {"progress": torch.tensor(used, dtype=torch.float64), **trainable.weights}
    for name, weight in trainable.weights.items():
        tensors |= {f"{name}/{part}": value for part, value in optimizer.state[weight].items()}
    save_tensors(tensors, file)


def _restore(trainable: TrainableHead, optimizer: torch.optim.Optimizer, file: Path) -> _BudgetUsed:
    tensors = {name: torch.from_numpy(each) for name, each in load_tensors(file).items()}
    used = _BudgetUsed(*tensors.pop("progress").tolist())
    for key, value in tensors.items():
        name, _, part = key.partition("/")
        if part:
            optimizer.state[trainable.weights[name]][part] = value.to(trainable.weights[name].device)
        else:
            trainable.weights[name].data.copy_(value)
    return used


@dataclass(frozen=True)
class TrainingReport:
    model: str
    text_tokens: int
    writing_seconds: float
    learning_seconds: float
    passes: float
    acceptance: float  # Of a first draft token,
    deeper_acceptance: float  # and of one after an accepted one.
    held_out_tokens: int


def train(
    model: SourceModel,
    open_engine: Callable[[], Engine],
    text: TrainingText | None,
    seconds: float,
    vocabulary_size: int,
    output: Path,
    force: bool,
) -> TrainingReport:
    with training_dir(output, {"model": model.base.fingerprint, "text": text and keys.key(text)}, force) as work:
        corpus = Corpus(work)
        if corpus.passages:
            say(f"Going on with the unfinished run in {output}")
        if corpus.seconds < seconds * _WRITING_SHARE and not (work / _OPTIMIZER_FILE).exists():
            _write(open_engine(), text, corpus, seconds * _WRITING_SHARE, work)
        if len(corpus.passages) < _MIN_PASSAGES:
            advice = "Raise --minutes" if text is None else "Raise --minutes, or give more --text"
            raise IngotError(f"The model has read only {corpus.tokens} tokens, too few to learn from. {advice}.")
        stride = max(_HELD_OUT_EVERY, len(corpus.passages) // _MAX_HELD_OUT)
        passages = [each for number, each in enumerate(corpus.passages) if number % stride]
        embedding, head = (model.checkpoint.table(name, model.spec) for name in (EMBEDDING, HEAD))
        if (device := learning_device()).type != "cpu":
            say(f"Learning on torch's {device.type} device.")
        trainable = TrainableHead(model.spec, embedding, head, passages, device)
        left = max(seconds - corpus.seconds, seconds * (1 - _WRITING_SHARE) / 2)  # A lowered budget still leaves some.
        _, spent, passes = optimize(trainable, passages, left, work / _OPTIMIZER_FILE)
        vocabulary = sorted(trainable.by_frequency[: vocabulary_size or None].tolist())
        measures = trainable.acceptance(corpus.passages[::stride], vocabulary)
        report = TrainingReport(model.row.model, corpus.tokens, corpus.seconds, spent, passes, *measures)
        config, tensors = trainable.published(MAX_TOKENS)
        with (work / WEIGHTS_FILE).open("wb") as file:
            torch.save(tensors, file)
        HeadMetadata(vocabulary if len(vocabulary) < model.spec.vocab_size else None, asdict(report)).save(work)
        (work / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return report


def _write(engine: Engine, text: TrainingText | None, corpus: Corpus, seconds: float, work: Path) -> None:
    """Add passages to the corpus. Their states may take a quarter of the memory, and half of the free disk."""
    room = min(host_memory() // 4, shutil.disk_usage(work).free // 2) // (2 * engine.manifest.shape.hidden_size)
    writer = PassageWriter(engine, len(corpus.passages))
    fresh: list[RecordedPassage] = []
    tokens = corpus.tokens
    saved = monotonic()

    def spent() -> float:
        return corpus.seconds + monotonic() - saved

    def is_enough() -> bool:
        return spent() >= seconds or tokens >= room

    with clock("Writing text" if text is None else "Reading text", seconds) as show:
        try:
            for passages in writer.run(writer.scripts(text), is_enough):
                fresh += passages
                tokens += sum(len(each.tokens) for each in passages)
                show(spent(), f"{tokens:,} tokens")
                if fresh and monotonic() - saved > SAVE_SECONDS:
                    whole, fresh = fresh, []
                    corpus.add(whole, monotonic() - saved)
                    saved = monotonic()
        finally:
            if fresh:
                corpus.add(fresh, monotonic() - saved)
