"""Checks pickles before they are loaded, and reads torch's.

A restricted unpickler runs no foreign code, but a small file could still make it crash, hang or fill the memory.
"""

import mmap
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAX_OPCODES = 5_000_000  # A tensor takes about 40.
_MAX_TUPLE_SIZE = 1000  # With all that is in it. As a key it is hashed, and that recurses without a limit.
_IN_PLACE_OPCODES = ("DUP", "BUILD", "APPENDS", "SETITEMS", "ADDITEMS")  # These leave their first operand on the stack.
_OLD_FORMAT_PICKLES = 5  # They come before the tensors' bytes.


def check_pickle(file: Any, size: int) -> None:
    """Simulate the next pickle's stack, with each object's size in its place. A refusal may be any Exception."""
    stacks: list[list[int]] = [[]]
    memo: dict[int, int] = {}
    for count, (code, argument, _) in enumerate(pickletools.genops(file)):
        if count > _MAX_OPCODES or "bytearray" in str(argument if code.name == "GLOBAL" else ""):
            raise ValueError("it is too large")
        if code.name == "MARK":
            stacks.append([])
        elif "PUT" in code.name or code.name == "MEMOIZE":
            index = len(memo) if argument is None else int(argument)
            if index > size:  # The unpickler allocates its memo up to the index.
                raise ValueError("it is damaged")
            memo[index] = stacks[-1][-1]
        elif "GET" in code.name:
            stacks[-1].append(memo[int(argument or 0)])
        else:
            before = code.stack_before
            taken = stacks.pop() if pickletools.markobject in before else []
            singles = before.index(pickletools.markobject) if pickletools.markobject in before else len(before)
            taken += [stacks[-1].pop() for _ in range(singles)]
            parts = 1 + sum(taken) if "TUPLE" in code.name else 1
            if parts > _MAX_TUPLE_SIZE:
                raise ValueError("it is nested too deeply")
            stacks[-1] += [taken[-1] if code.name in _IN_PLACE_OPCODES else parts] * len(code.stack_after)


def check_old_format(file: Any, size: int) -> None:
    for _ in range(_OLD_FORMAT_PICKLES):
        check_pickle(file, size)


def check_saved(path: Path) -> None:
    """Check a `torch.save` file. It must not be compressed: once mapped, those bytes would be taken for numbers."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                check_old_format(mapped, len(mapped))
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it is compressed")
                with archive.open(member) as data:  # This checks its header, which torch trusts when it maps.
                    if member.filename.lower().endswith("/data.pkl"):
                        check_pickle(data.read(), member.file_size)


def load_saved(path: Path) -> Any:
    """Load a checked `torch.save` file. A zip is mapped, but one in the older format can only be read whole."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def plain_tensors(loaded: Any, path: Path) -> dict[str, Tensor]:
    """Return the tensors in a dict from that file. Unless each is named, dense and whole, raise any Exception."""
    tensors = {name: each.detach() for name, each in loaded.items() if isinstance(each, Tensor)}
    size = path.stat().st_size
    for name, each in tensors.items():
        is_dense = each.layout == torch.strided and each.is_cpu and not (each.is_quantized or each.is_nested)
        if not (is_dense and name.encode() and each.nbytes <= each.untyped_storage().nbytes() <= size):
            raise ValueError("it holds an unusual tensor")
    return tensors
