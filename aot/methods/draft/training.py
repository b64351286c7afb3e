"""Trains a head within a time budget: first the engine writes or reads a text, and then the head learns from it."""

import json
import shutil
from collections.abc import Callable, Sequence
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
from aot.methods.draft.learning import learn
from aot.methods.draft.workshop import workshop
from aot.progress import clock, say
from runtime.engine.engine import Engine
from runtime.format.layout import EMBEDDING, HEAD
from runtime.system.errors import IngotError
from runtime.system.hardware import host_memory

_WRITING_SHARE = 0.55  # Of the budget.
_FEWEST_PASSAGES = 4
_HELD_OUT_EVERY, _MOST_HELD_OUT = 30, 64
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
    text: Text | None,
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
        embedding, head = (model.checkpoint.table(name, model.spec) for name in (EMBEDDING, HEAD))
        learner = Learner(model.spec, embedding, head, passages)
        left = max(seconds - corpus.seconds, seconds * (1 - _WRITING_SHARE) / 2)  # A lowered budget still leaves some.
        _, spent, passes = learn(learner, passages, left, work / _LEARNER_FILE)
        vocabulary = sorted(learner.commonest[: vocabulary_size or None].tolist())
        measures = learner.acceptance(held_out, vocabulary)
        report = Report(model.row.model, corpus.tokens, corpus.seconds, spent, passes, *measures)
        config, tensors = learner.published(LONGEST)
        with (work / WEIGHTS_FILE).open("wb") as file:
            torch.save(tensors, file)
        Description(vocabulary if len(vocabulary) < model.spec.vocab_size else None, asdict(report)).save(work)
        (work / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return report


def _write(engine: Engine, text: Text | None, corpus: Corpus, seconds: float, work: Path) -> None:
    """The states are held in memory, so they may take a quarter of it, and half of the free disk."""
    room = min(host_memory() // 4, shutil.disk_usage(work).free // 2) // (2 * engine.manifest.shape.hidden_size)
    writer, fresh = Writer(engine, len(corpus.passages)), list[Passage]()
    tokens, saved = corpus.tokens, monotonic()

    def spent() -> float:
        return corpus.seconds + monotonic() - saved

    def is_enough() -> bool:
        return spent() >= seconds or tokens >= room

    with clock("Writing text" if text is None else "Reading text", seconds) as show:
        try:
            for passages in writer.run(writer.scripts(text), is_enough):
                fresh, tokens = fresh + passages, tokens + sum(len(each.tokens) for each in passages)
                show(spent(), f"{tokens:,} tokens")
                if fresh and monotonic() - saved > SAVE_SECONDS:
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
