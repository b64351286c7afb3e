"""Writes the weight file, as IRPA or safetensors. It is made empty, with room for every tensor, and filled in place."""

import json
import mmap
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import torch
from torch import Tensor

from runtime.system import disk
from runtime.system.errors import IREE_ERRORS, IngotError, first_line

_ALIGNMENT = 64  # IREE silently copies a tensor that is less aligned, where it would otherwise map it.
_DTYPES = {torch.uint8: "U8", torch.int8: "I8", torch.int32: "I32", torch.float16: "F16", torch.float32: "F32"}


def write(tensors: dict[str, Tensor], pieces: Iterable[tuple[str, Tensor]], path: Path) -> None:
    """Write tensors of these shapes and types, whose bytes `pieces` gives in order. The suffix picks the format."""
    (_create_safetensors if path.suffix == ".safetensors" else _create_irpa)(tensors, path)
    offsets = places(path)
    with path.open("r+b") as file:
        for name, piece in pieces:
            file.seek(offsets[name])
            offsets[name] += file.write(piece.contiguous().numpy().data)


def places(path: Path) -> dict[str, int]:
    """Return the offset of each tensor in the file."""
    written = rt.ParameterIndex()
    written.load(str(path), format=path.suffix[1:])
    return {name: entry.file_storage[1] for name, entry in written.items()}


class Mapped:
    """A memory-mapped weight file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._places = places(path)

    def read(self, likes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a view of each tensor that the file has, with the shape and type of the one in `likes`."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Torch has no read-only tensors.
            return {
                name: torch.frombuffer(self.memory, dtype=each.dtype, count=each.numel(), offset=at).view(each.shape)
                for name, each in likes.items()
                if (at := self._places.get(name)) is not None
            }


def _create_irpa(tensors: dict[str, Tensor], path: Path) -> None:
    """Create the file full of zeros, which take no memory. IREE writes an archive only whole."""
    blank = rt.ParameterIndex()
    zeros = np.zeros(max(each.nbytes for each in tensors.values()), np.uint8)
    for name, tensor in tensors.items():
        blank.add_buffer(name, zeros[: tensor.nbytes])
    try:
        blank.create_archive_file(str(path))
    except IREE_ERRORS as error:
        disk.check_room(path.parent)
        raise IngotError(f"Cannot write {path} ({first_line(error)}). Is the disk full?") from error


def _create_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Create the file by hand, as the library aligns to only 8 bytes. It may have no gaps, so padding is a tensor."""
    entries: dict[str, dict[str, Any]] = {}
    end = 0
    for name, tensor in tensors.items():
        padding = torch.empty(-tensor.nbytes % _ALIGNMENT, dtype=torch.uint8)
        for key, each in [(name, tensor), (f"{name}.padding", padding)]:
            if each.nbytes:
                span = [end, end := end + each.nbytes]
                entries[key] = {"dtype": _DTYPES[each.dtype], "shape": list(each.shape), "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
