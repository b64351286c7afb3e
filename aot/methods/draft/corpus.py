"""Stores a head's training text, with the model's hidden states, in shards on disk."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from aot.calibration.generation import Passage
from aot.methods.gptq.journal import save_tensors
from runtime.system.errors import IngotError

SAVE_SECONDS = 60  # At most so much work is lost if the process is killed.


def load_tensors(path: Path) -> dict[str, NDArray[np.generic]]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise IngotError(f"{path} is damaged. Remove it, and run the command again to go on.") from error


class Corpus:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.passages: list[Passage] = []
        self.seconds = 0.0  # That making them took.
        paths = sorted(folder.glob("[0-9]*.safetensors"))
        self._next_shard = int(paths[-1].stem) + 1 if paths else 0
        for shard in map(load_tensors, paths):
            ends = np.cumsum(shard["lengths"])[:-1]
            tokens, states = (np.split(shard[name], ends) for name in ("tokens", "states"))
            self.passages += map(Passage, tokens, states, shard["reply_starts"].tolist())
            self.seconds += shard["seconds"].item()

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.passages)

    def add(self, passages: Sequence[Passage], seconds: float) -> None:
        tokens, states, starts = zip(*passages, strict=True)
        shard = {"tokens": np.concatenate(tokens), "states": np.concatenate(states), "reply_starts": np.array(starts)}
        shard |= {"lengths": np.array([len(each) for each in tokens]), "seconds": np.array([seconds])}
        path = self._folder / f"{self._next_shard:05}.safetensors"
        save_tensors({name: torch.from_numpy(each) for name, each in shard.items()}, path)
        self._next_shard += 1
        self.passages += passages
        self.seconds += seconds


def batches(passages: Sequence[Passage], size: int, seed: int) -> Iterator[list[Passage]]:
    """Yield batches without end. Each has about `size` tokens, in passages of much the same length."""
    shuffler = random.Random(seed)
    while True:
        groups, tokens = list[list[Passage]](), size
        for passage in sorted(passages, key=lambda each: len(each.tokens) * shuffler.uniform(0.97, 1.03)):
            if tokens >= size:
                groups.append([])
                tokens = 0
            groups[-1].append(passage)
            tokens += len(passage.tokens)
        shuffler.shuffle(groups)
        yield from groups
