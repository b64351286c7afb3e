"""A head's training text with the model's states, on disk in shards that appear whole."""

import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from aot.calibration.generation import Passage
from runtime.system.errors import IngotError

SAVE_SECONDS = 60  # At most so much work is lost if the process is killed.


def save_whole(tensors: dict[str, NDArray[np.generic]], path: Path) -> None:
    try:
        save_file(tensors, partial := path.with_suffix(".partial"))
    except SafetensorError as error:
        raise IngotError(f"Cannot write {path} ({error}). Make room, and run the command again to go on.") from error
    with partial.open("rb") as file:  # Or a power cut could leave neither the old state nor the new.
        os.fsync(file.fileno())
    partial.replace(path)


def load_whole(path: Path) -> dict[str, NDArray[np.generic]]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise IngotError(f"{path} is damaged. Remove it, and run the command again to go on.") from error


class Corpus:
    def __init__(self, folder: Path) -> None:
        self._folder, self.passages, self.seconds = folder, list[Passage](), 0.0  # That the writing took.
        self._shards = sorted(folder.glob("[0-9]*.safetensors"))
        for shard in map(load_whole, self._shards):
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
        path = self._folder / f"{int(self._shards[-1].stem) + 1 if self._shards else 0:05}.safetensors"
        save_whole(shard, path)
        self._shards.append(path)
        self.passages += passages
        self.seconds += seconds


def batches(passages: Sequence[Passage], size: int, seed: int) -> Iterator[list[Passage]]:
    """Without end. A batch has about `size` tokens, in passages of much the same length."""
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
