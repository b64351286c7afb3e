"""What the attention kernels of every backend share: the heads' shape, the operands and the cache's addressing."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from aot.kernels.dispatch import Dim, Kernel, Unit
from aot.kernels.vectors import Value
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import PAGE, Column

MASKED = -1e30  # The score of a key that is not seen.


@dataclass(frozen=True)
class Heads:
    """The shape and settings of one layer's attention. `queries` and `keys` count heads."""

    queries: int
    keys: int
    dim: int
    norm_epsilon: float = 0.0  # If not 0, each query and key head goes through RMSNorm before RoPE, as in Qwen 3.
    per_token_norm: bool = False  # Whether that norm's weights are given for each token.
    scale: float | None = None  # The factor on query-key products. None means `dim ** -0.5`.

    @property
    def softmax_scale(self) -> float:
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def in_width(self) -> int:
        """The padded width of the q, k and v projections side by side."""
        return round_up((self.queries + 2 * self.keys) * self.dim, GROUP)

    @property
    def out_width(self) -> int:
        return round_up(self.queries * self.dim, GROUP)


class AttentionSpec(NamedTuple):
    heads: Heads
    tokens: Dim
    precision: str  # Of the cache.


class AttentionOperands:
    """Declares `qkv, rotations, metadata, any norm weight, cache`, with which each attention kernel begins.

    The cache is seen as an array of `unit`, and the f32 operands as vectors of `lanes`.
    """

    def __init__(
        self, kernel: Kernel, spec: AttentionSpec, writes: bool, unit: Unit | None = None, lanes: int = 0
    ) -> None:
        heads, tokens, precision = spec
        self.kernel, self.heads = kernel, heads
        self.qkv = kernel.input("f32", tokens, heads.in_width, unit=("f32", lanes))
        self.rotations = kernel.input("f32", tokens, 2, heads.dim, unit=("f32", lanes))
        self.metadata = kernel.input("i32", tokens, len(Column))
        norm_shape = (tokens, 2, heads.dim) if heads.per_token_norm else (2, heads.dim)
        self.norm_weight = kernel.input("f32", *norm_shape, unit=("f32", lanes)) if heads.norm_epsilon else None
        self.cache = (kernel.in_place if writes else kernel.input)(precision, "cache_rows", heads.dim, unit=unit)
        self.key_to_value = heads.keys * PAGE * heads.dim

    def field(self, token: Value, column: Column) -> Value:
        return self.metadata.load(token * len(Column) + column).to("index")

    def head_start(self, token: Value, head: Value) -> Value:
        """Return a head's offset in `qkv`, whose heads are numbered through queries, keys and values."""
        return token * self.heads.in_width + head * self.heads.dim

    def norm_start(self, token: Value, head: Value) -> Value:
        rows_per_token = 2 if self.heads.per_token_norm else 0
        return (token * rows_per_token + (head // self.heads.queries).min(1)) * self.heads.dim

    def key_row(self, slot: Value, head: Value) -> Value:
        return (slot // PAGE * (2 * self.heads.keys) + head) * PAGE + slot % PAGE

    def new_key_start(self, token: Value, head: Value) -> Value:
        return self.key_row(self.field(token, Column.WRITE_SLOT), head) * self.heads.dim


class VisibleSlots:
    """The slots that one token attends to: two spans of `read_slots`. A key's rank is its index among them."""

    def __init__(self, operands: AttentionOperands, token: Value) -> None:
        self._start = operands.field(token, Column.START)
        self._length = operands.field(token, Column.LENGTH)
        self._tail = operands.field(token, Column.TAIL_START)
        self.count = self._length + operands.field(token, Column.TAIL_LENGTH)
        self.sinks = operands.field(token, Column.SINKS)

    def to(self, element: str) -> "VisibleSlots":
        """Return the same, for ranks of another type."""
        other = copy(self)
        vars(other).update({name: each.to(element) for name, each in vars(self).items()})
        return other

    def span_end(self, rank: Value) -> Value:
        """Return the rank after the last of the span that holds this one."""
        return rank.below(self._length).select(self._length, self.count)

    def place(self, rank: Value) -> Value:
        """Return the index in `read_slots` of the key of this rank."""
        return rank.below(self._length).select(self._start + rank, self._tail + rank - self._length)
