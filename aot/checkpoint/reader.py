"""Reads a checkpoint's tensors one at a time. Nothing in it is ever executed."""

import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from aot.checkpoint.pickles import check_saved, load_saved, plain_tensors
from aot.quant.formats import Format, QuantizedMatrix
from runtime.format.layout import EMBEDDING, HEAD, PER_LAYER_PROJECTION, PER_LAYER_TABLE
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile

FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ALL_ROWS, ROWS_READ_AT_ONCE = slice(None), 8192
_MAX_MAPPED = 2**26  # Bytes read from a file before it is opened afresh, so that they do not stay mapped.


class Picked(NamedTuple):
    """Some of a tensor's rows in any order, or all of a matrix's columns. Either keeps a quantized one's codes."""

    indices: Tensor
    length: int  # That the tensor must have along the axis.
    axis: int = 0


View = slice | Picked | Callable[[Tensor], Tensor]  # A function may give any other part of a tensor, as floats.


class QuantInfo(NamedTuple):
    """How a checkpoint's matrix is quantized."""

    label: str
    bits: float  # Per weight, with its scales.
    fmt: Format | None  # Our format for these codes, if one can represent them.
    order: tuple[int, ...] | None = None  # The permutation of the inputs which that needs, for GPTQ's act-order.


class Checkpoint:
    """The tensors of a float checkpoint. Subclasses for quantized ones give floats too, and also their codes."""

    has_f16_tables = False  # If so they stay f16 beside the codes: rounding an embedding can change a token's experts.

    def __init__(
        self, files: dict[Path, list[str]], names: list[str] | None = None, rename: Callable[[str], str | None] = str
    ) -> None:
        """`files` has what an index lists in each file. A subclass that opens its file itself gives its `names`.

        `rename` gives the name that a stored tensor is read under, or None to leave it out.
        """
        self._folder = next(iter(files)).parent
        self._last_pickle: dict[Path, dict[str, Tensor]] = {}
        self._last_opened: tuple[Path, Any, int] | None = None  # With the bytes that were read from it.
        self._views: dict[str, tuple[str, View]] = {}  # The tensor that a name is a part of.
        found = {path: self._names(path) if names is None else names for path in files}
        places = {name: path for path in files for name in found[path]}
        for path, listed in files.items():
            if missing := set(listed).difference(found[path]):
                raise BadFile(f"{path} lacks {min(missing)}, which the index says is in it. Download it again.")
            places |= dict.fromkeys(listed, path)
        self._stored = {own: name for name in places if (own := rename(name)) is not None}
        self._files = {own: places[name] for own, name in self._stored.items()}
        self._unread = {name for name in self._files if ".layers." in f".{name}" and not name.endswith(".inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def read_raw(self, name: str) -> Tensor:
        """Return a tensor without checking its shape or type."""
        if name not in self._files:
            raise BadFile(f"The checkpoint in {self._folder} has no tensor {name}. Does config.json belong to it?")
        self.mark_read(name)
        if name not in self._views:
            return self._load(name)
        whole, view = self._views[name]
        tensor = self.read_raw(whole)
        if isinstance(view, Picked):
            self._check_length(whole, tensor, view)
            return tensor.index_select(view.axis, view.indices)
        return view(tensor) if callable(view) else torch.atleast_1d(tensor)[view]

    def read(self, name: str, *shape: int, rows: slice = ALL_ROWS) -> Tensor:
        """Return a float tensor of this shape, or some of its rows, in its stored type."""
        tensor = self.read_raw(name)
        if tuple(tensor.shape) != shape or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadFile(
                f"{name} in {self._files[name]} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for"
                f" f32, f16 or bf16 {list(shape)}. Does config.json belong to these weights?"
            )
        return tensor[rows]

    def quant_info(self, name: str) -> QuantInfo | None:
        """Return how a matrix is quantized, or None if it is stored as floats."""
        whole, view = self._views.get(name, (name, ALL_ROWS))
        info = None if callable(view) else self._quant_info(whole)
        if info and info.fmt and isinstance(view, Picked) and view.axis:  # The codes stay, and the inputs move.
            return info._replace(order=tuple(view.indices.argsort().tolist()))
        return info

    def read_quantized(self, name: str, fmt: Format, *shape: int, rows: slice = ALL_ROWS) -> QuantizedMatrix:
        """Return a matrix's codes, in the format and the order of inputs that `quant_info` gives."""
        self.mark_read(name)
        whole, view = self._views.get(name, (name, ALL_ROWS))
        assert not callable(view)
        matrix = self._load_quantized(whole, fmt)
        if isinstance(view, Picked):
            self._check_length(whole, matrix.codes, view)
        matrix = matrix.rows(view if isinstance(view, slice) else ALL_ROWS if view.axis else view.indices)
        if matrix.codes.shape != shape:
            self.read(name, *shape)  # This raises the error.
        return matrix.rows(rows)

    def table(self, name: str, spec: ModelSpec) -> Tensor:
        """Return the embedding or the LM head."""
        return self.read(self.table_name(name, spec), spec.vocab_size, spec.hidden_size)

    def table_name(self, name: str, spec: ModelSpec) -> str:
        """Return the name that a table is stored under. A tied checkpoint may keep its one table under either."""
        return name if name in self or not spec.tie_word_embeddings else HEAD if name == EMBEDDING else EMBEDDING

    def is_tied(self, spec: ModelSpec) -> bool:
        """Whether the config ties the LM head and the weights agree. Many tied checkpoints store the table twice."""
        if spec.tie_word_embeddings and EMBEDDING in self and HEAD in self:
            return torch.equal(self.table(EMBEDDING, spec), self.table(HEAD, spec))
        return spec.tie_word_embeddings

    def split_fused(self, spec: ModelSpec) -> None:
        """Offer the parts of each `qkv_proj` and `gate_up_proj` under the names of separate projections."""
        for stage in spec.matrices.values():
            *firsts, last = stage.projections
            whole = f"{last.rpartition('.')[0]}.{stage.module.rpartition('.')[2]}.weight"
            if firsts and whole in self:
                cuts = accumulate(stage.projections[name] for name in firsts)
                # The last part takes all that is left, so that `read` notices a tensor that is too long.
                for name, rows in zip(stage.projections, pairwise([0, *cuts, None]), strict=True):
                    self._add_view(f"{name}.weight", whole, slice(*rows))

    def split_by_layer(self, spec: ModelSpec) -> None:
        """Offer each layer's part of Gemma 4's per-layer tensors, and let it store keys that no layer makes."""
        width, count = spec.layers[0].per_layer_input_size, len(spec.layers)
        table, projection = (f"model.{each}.weight" for each in (PER_LAYER_TABLE, PER_LAYER_PROJECTION))
        for at in range(count if width and table in self and projection in self else 0):
            rows = slice(at * width, (at + 1) * width if at < count - 1 else None)
            self._add_view(f"model.layers.{at}.{PER_LAYER_PROJECTION}.weight", projection, rows)
            self._add_view(f"model.layers.{at}.{PER_LAYER_TABLE}.weight", table, partial(_layer_table, spec, at))
        shared = [f"model.layers.{at}.self_attn" for at in spec.sharing_layers]
        unused = tuple(f"{block}.{part}." for block in shared for part in ("k_proj", "v_proj", "k_norm"))
        self.mark_read(*(name for name in self if name.startswith(unused)))

    def offer(self, name: str, whole: str, view: View) -> None:
        """List a part of a tensor under a name of its own. It is cut when it is read."""
        self._views[name] = whole, view
        self._add_derived(name, whole)

    def mark_read(self, *names: str) -> None:
        self._unread.difference_update(names)

    def check_all_read(self) -> None:
        """Refuse a layer's tensor that the model has no place for: without it the text would be plausible but wrong."""
        if self._unread:
            raise BadFile(
                f"The checkpoint in {self._folder} holds {min(self._unread)}, which its config.json has no place for."
                " Does config.json belong to it?"
            )

    def _add_derived(self, name: str, *sources: str) -> None:
        """List a tensor that stands in for the stored ones that it is made from."""
        self._files[name] = self._files[sources[0]]
        self.mark_read(*sources)
        self._unread.add(name)

    def _add_view(self, name: str, whole: str, view: slice | Callable[[Tensor], Tensor]) -> None:
        self.offer(name, whole, view)

    def _check_length(self, name: str, tensor: Tensor, view: Picked) -> None:
        if tensor.shape[view.axis : view.axis + 1] != (view.length,):
            raise BadFile(
                f"{name} in {self._files[name]} is {list(tensor.shape)}, but config.json calls for {view.length}"
                f" {'columns' if view.axis else 'rows'}. Does config.json belong to these weights?"
            )

    def _quant_info(self, name: str) -> QuantInfo | None:
        return None

    def _load_quantized(self, name: str, fmt: Format) -> QuantizedMatrix:
        raise NotImplementedError

    def _load(self, name: str) -> Tensor:
        return self._load_stored(name)

    def _load_stored(self, name: str) -> Tensor:
        """Map a stored tensor. Its file stays open for a while, since with many experts the header is long."""
        path = self._files[name]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[self._stored[name]].detach()
        if not self._last_opened or self._last_opened[0] != path:
            self._last_opened = path, safe_open(path, "pt"), 0
        _, file, size = self._last_opened
        tensor: Tensor = file.get_tensor(self._stored[name])
        self._last_opened = (path, file, size + tensor.nbytes) if size + tensor.nbytes < _MAX_MAPPED else None
        return tensor

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """Return a `torch.save` file's tensors. A file that cannot be mapped is kept until the next is read."""
        if zipfile.is_zipfile(path):
            return load_saved(path)
        if path not in self._last_pickle:
            self._last_pickle.clear()
            self._last_pickle[path] = load_saved(path)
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


def _layer_table(spec: ModelSpec, layer: int, whole: Any) -> Any:
    """Return a layer's columns of a tensor or an array, for the tokens that there are. The last has any left over."""
    if whole.ndim != 2:
        return whole
    width, is_last = whole.shape[1] // len(spec.layers), layer == len(spec.layers) - 1
    return whole[: spec.vocab_size, layer * width : None if is_last else (layer + 1) * width]
