"""A head's training text with the model's states, on disk in shards that appear whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file


class Passage(NamedTuple):
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]  # `[tokens, hidden]`
    reply_start: int  # 0 if the model wrote none of it.


def write_shard(path: Path, passages: Sequence[Passage], seconds: float) -> None:
    tokens, states, starts = zip(*passages, strict=True)
    tensors = {"tokens": np.concatenate(tokens), "states": np.concatenate(states), "reply_starts": np.array(starts)}
    tensors |= {"lengths": np.array([len(each) for each in tokens]), "seconds": np.array([seconds])}
    save_file(tensors, partial := path.with_suffix(".partial"))
    partial.replace(path)
