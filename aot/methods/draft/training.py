"""Trains a head within a time budget, resumably: the engine generates or prefills text, and the head learns it."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

import torch

from aot.cache import keys
from aot.calibration.generation import LONGEST, Passage, Text, Writer
from aot.checkpoint.origin import Opened
from aot.methods.draft.corpus import SAVE_SECONDS, Corpus
from aot.methods.draft.head import WEIGHTS_FILE, Description
from aot.methods.draft.learner import Learner
from aot.methods.draft.learning import optimize
from aot.methods.draft.workshop import workshop
from aot.progress import clock, say
from runtime.engine.engine import Engine
from runtime.format.layout import EMBEDDING, HEAD
from runtime.system.errors import IngotError
from runtime.system.hardware import host_memory

_WRITING_SHARE = 0.55  # Of the budget.
_MIN_PASSAGES = 4
_HELD_OUT_EVERY, _MAX_HELD_OUT = 30, 64
_OPTIMIZER_FILE = "learner.safetensors"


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
    model: Opened,
    open_engine: Callable[[], Engine],
    text: Text | None,
    seconds: float,
    vocabulary_size: int,
    output: Path,
    force: bool,
) -> TrainingReport:
    with workshop(output, {"model": model.base.fingerprint, "text": text and keys.key(text)}, force) as work:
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
        trainable = Learner(model.spec, embedding, head, passages)
        left = max(seconds - corpus.seconds, seconds * (1 - _WRITING_SHARE) / 2)  # A lowered budget still leaves some.
        _, spent, passes = optimize(trainable, passages, left, work / _OPTIMIZER_FILE)
        vocabulary = sorted(trainable.by_frequency[: vocabulary_size or None].tolist())
        measures = trainable.acceptance(corpus.passages[::stride], vocabulary)
        report = TrainingReport(model.row.model, corpus.tokens, corpus.seconds, spent, passes, *measures)
        config, tensors = trainable.published(LONGEST)
        with (work / WEIGHTS_FILE).open("wb") as file:
            torch.save(tensors, file)
        Description(vocabulary if len(vocabulary) < model.spec.vocab_size else None, asdict(report)).save(work)
        (work / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return report


def _write(engine: Engine, text: Text | None, corpus: Corpus, seconds: float, work: Path) -> None:
    """Add passages to the corpus. Their states may take a quarter of the memory, and half of the free disk."""
    room = min(host_memory() // 4, shutil.disk_usage(work).free // 2) // (2 * engine.manifest.shape.hidden_size)
    writer = Writer(engine, len(corpus.passages))
    fresh: list[Passage] = []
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
