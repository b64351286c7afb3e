"""Reads a checkpoint's tensors one at a time. Nothing in it is ever executed."""

import zipfile
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from aot.checkpoint.pickles import check_saved, plain_tensors
from aot.quant.formats import Coded, Format
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile

FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Origin(NamedTuple):
    """How a checkpoint's matrix is quantized."""

    label: str
    bits: float  # Per weight, with its scales.
    form: Format | None  # Ours for these codes, if one holds them.
    order: tuple[int, ...] | None = None  # In which the inputs must come for that, if not their own.


class Checkpoint:
    """A checkpoint of floats. Its quantized subclasses give floats too, and also their codes."""

    has_f16_tables = False  # Beside codes. Then they stay so, since rounding an embedding can change a token's experts.

    def __init__(self, files: dict[Path, list[str]]) -> None:
        self._folder = next(iter(files)).parent
        self._last_pickle: dict[Path, dict[str, Tensor]] = {}
        self._fused: dict[str, tuple[str, slice]] = {}  # The stored tensor that holds one, and its rows there.
        held = {path: self._names(path) for path in files}
        self._files = {name: path for path, names in held.items() for name in names}
        for path, listed in files.items():
            if missing := set(listed).difference(held[path]):
                raise BadFile(f"{path} lacks {min(missing)}, which the index says is in it. Download it again.")
            self._files |= dict.fromkeys(listed, path)
        self._unread = {name for name in self._files if ".layers." in f".{name}" and not name.endswith(".inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def stored(self, name: str) -> Tensor:
        """A tensor of any shape and type."""
        if name not in self._files:
            raise BadFile(f"The checkpoint in {self._folder} has no tensor {name}. Does config.json belong to it?")
        self.pass_over(name)
        whole, rows = self._fused.get(name, (name, None))
        return self._load(name) if rows is None else torch.atleast_1d(self._load(whole))[rows]

    def origin(self, name: str) -> Origin | None:
        """Return how a matrix is quantized, or None if it is stored as floats."""
        return self._origin(self._fused[name][0] if name in self._fused else name)

    def coded(self, name: str, form: Format, *shape: int) -> Coded:
        """Return a matrix's codes in the format of its origin, with its inputs in the origin's order."""
        self.pass_over(name)
        whole, rows = self._fused.get(name, (name, slice(None)))
        coded = self._coded(whole, form).rows(rows)
        if coded.codes.shape != shape:
            self.read(name, *shape)  # Which says why.
        return coded

    def split_fused(self, spec: ModelSpec) -> None:
        """Offer the parts of each `qkv_proj` and `gate_up_proj` under the names of separate projections."""
        for stage in spec.matrices.values():
            *firsts, last = stage.projections
            whole = f"{last.rpartition('.')[0]}.{stage.module.rpartition('.')[2]}.weight"
            if not firsts or whole not in self:
                continue
            starts = [0, *accumulate(stage.projections[name] for name in firsts)]
            # The last part takes all that is left, so that `read` notices a tensor that is too long.
            for name, start, stop in zip(stage.projections, starts, [*starts[1:], None], strict=True):
                self._add_part(f"{name}.weight", whole, slice(start, stop))
                self._files[f"{name}.weight"] = self._files[whole]
            self.pass_over(whole)

    def pass_over(self, *names: str) -> None:
        """They count as read."""
        self._unread.difference_update(names)

    def _add_part(self, name: str, whole: str, rows: slice) -> None:
        self._fused[name] = whole, rows

    def _origin(self, name: str) -> Origin | None:
        return None

    def _coded(self, name: str, form: Format) -> Coded:
        raise NotImplementedError

    def _load(self, name: str) -> Tensor:
        """Files are reopened each time, so what was read does not stay mapped."""
        if (path := self._files[name]).suffix != ".safetensors":
            return self._unpickle(path)[name].detach()
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor in its stored type."""
        tensor, path = self.stored(name), self._files[name]
        if tuple(tensor.shape) != shape or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadFile(
                f"{name} in {path} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for"
                f" f32, f16 or bf16 {list(shape)}. Does config.json belong to these weights?"
            )
        return tensor

    def table(self, name: str, spec: ModelSpec) -> Tensor:
        """The embedding or the head."""
        return self.read(self.table_name(name, spec), spec.vocab_size, spec.hidden_size)

    def table_name(self, name: str, spec: ModelSpec) -> str:
        """A tied checkpoint may keep its one table under either name."""
        return name if name in self or not spec.tie_word_embeddings else HEAD if name == EMBEDDING else EMBEDDING

    def outer(self, name: str, spec: ModelSpec) -> Tensor:
        """A tensor of one of our Linears that is outside the layers."""
        return self.table(HEAD if name == HEAD else EMBEDDING, spec)

    def has_own_head(self, *shape: int) -> bool:
        """Many tied checkpoints store the one table twice."""
        names = (EMBEDDING, HEAD)
        return all(name in self for name in names) and not torch.equal(*(self.read(name, *shape) for name in names))

    def check_all_read(self) -> None:
        """A layer's tensor that the model has no place for would leave it writing plausible, wrong text."""
        if self._unread:
            raise BadFile(
                f"The checkpoint in {self._folder} holds {min(self._unread)}, which its config.json has no place for."
                " Does config.json belong to it?"
            )

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """A zip file is mapped. One in torch's older format can only be read whole, so it is kept until the next."""
        if zipfile.is_zipfile(path):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if path not in self._last_pickle:
            self._last_pickle.clear()
            self._last_pickle[path] = torch.load(path, map_location="cpu", weights_only=True)
        return self._last_pickle[path]

    def _names(self, path: Path) -> list[str]:
        try:
            if path.suffix != ".safetensors":
                check_saved(path)
                return list(plain_tensors(self._unpickle(path), path))
            with safe_open(path, "pt") as file:
                return list(file.keys())
        except Exception as error:  # A foreign file can make the unpickler raise anything.
            raise BadFile(f"{path} is damaged, or holds more than plain tensors. Download it again.") from error
