"""Reads a checkpoint's tensors one at a time. Nothing in it is ever executed."""

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import IngotError


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._folder = files[0].parent
        self._files = {name: path for path in files for name in _names(path)}
        self._unread = {name for name in self._files if ".layers." in name and not name.endswith(".inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor in its stored type. Files are reopened each time, so what was read does not stay mapped."""
        if name not in self._files:
            raise IngotError(f"The checkpoint in {self._folder} has no tensor {name}. Does config.json belong to it?")
        path = self._files[name]
        self._unread.discard(name)
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(name)
        else:
            tensor = _load_bin(path)[name].detach()
        if tuple(tensor.shape) != shape or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise IngotError(
                f"{name} in {path} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for"
                f" f32, f16 or bf16 {list(shape)}. Does config.json belong to these weights?"
            )
        return tensor

    def check_all_read(self) -> None:
        """A layer's tensor that the model has no place for would leave it writing plausible, wrong text."""
        if self._unread:
            raise IngotError(
                f"The checkpoint in {self._folder} holds {min(self._unread)}, which its config.json has no place for."
                " Does config.json belong to it?"
            )


def _load_bin(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _names(path: Path) -> list[str]:
    try:
        if path.suffix != ".safetensors":
            return list(_load_bin(path))
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise IngotError(f"{path} is damaged, or holds more than plain tensors. Download it again.") from error
