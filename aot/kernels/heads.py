"""What the attention kernels of every backend share: the heads' shape, the operands and the cache's addressing."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from aot.kernels.dispatch import Dim, Kernel, Unit
from aot.kernels.vectors import LOG2_E, ROUNDER, Value, total, vector_of
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import PAGE, Column, cache_row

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
    unrotated: int = 0  # So many of a head's last numbers are left out of RoPE.
    # The rest are as in `runtime.format.stages.Attention`.
    query_growth: float = 0
    original_context: int = 0
    value_norm: bool = False
    keys_are_values: bool = False
    writes: bool = True  # If not, it has only queries, and reads another layer's cache.
    has_gates: bool = False  # Whether each query is followed by as many numbers, which attention skips.

    @property
    def rotated(self) -> int:
        return self.dim - self.unrotated

    @property
    def first_value(self) -> int:
        """The number of the first value head, where heads are numbered through queries, keys and values."""
        return self.queries + (0 if self.keys_are_values else self.keys)

    @property
    def softmax_scale(self) -> float:
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def in_width(self) -> int:
        """The padded width of the q, k and v projections side by side."""
        count = self.first_value + self.keys if self.writes else self.queries
        return round_up((count + self.queries * self.has_gates) * self.dim, GROUP)

    @property
    def out_width(self) -> int:
        return round_up(self.queries * self.dim, GROUP)


class AttentionSpec(NamedTuple):
    heads: Heads
    tokens: Dim
    cache_type: str  # f32, f16 or int8.
    sink_logits: Dim | None = None  # Their rows, if the heads have any: one, or one for each token.

    @property
    def is_int8(self) -> bool:
        return self.cache_type == "int8"


class SinkLogits:
    """Declares any sink logits, as the operand that follows all of a kernel's other inputs."""

    def __init__(self, kernel: Kernel, spec: AttentionSpec, exp2: Callable[[Value], Value] = Value.exp2) -> None:
        rows, self._exp2 = spec.sink_logits, exp2
        self._of = kernel.vectors(rows, round_up(spec.heads.queries, GROUP)) if rows else None

    def added(self, weight: Value, peak: Value, tokens: Sequence[Value], head: Value) -> Value:
        """Add a head's sink to a softmax's total weight, for a token in each lane. `peak` is in units of `ln 2`."""
        if not self._of:
            return weight
        logits = [self._of(token).load(head) for token in tokens]
        sinks = vector_of(logits) if weight.lanes else logits[0]
        return weight + self._exp2(sinks.fma(sinks.like(LOG2_E), peak * -1))  # Left to the compiler, only some fuse.


class AttentionOperands:
    """Declares `qkv, rotations, metadata, any norm weight, any smoothing, cache`, with which each kernel begins.

    Kernels call the first five their *inputs*. The cache is seen as an array of `unit`, and the f32 operands as
    vectors of `lanes`.
    """

    def __init__(
        self, kernel: Kernel, spec: AttentionSpec, writes: bool, unit: Unit | None = None, lanes: int = 0
    ) -> None:
        heads, tokens, cache_type, _ = spec
        self.kernel, self.heads = kernel, heads
        self.qkv = kernel.input("f32", tokens, heads.in_width, unit=("f32", lanes))
        self.rotations = kernel.input("f32", tokens, 2, heads.rotated, unit=("f32", lanes))
        self.metadata = kernel.input("i32", tokens, len(Column))
        self._norm_width = (2 if heads.writes else 1) * heads.dim
        norm_shape = (tokens if heads.per_token_norm else 1, self._norm_width)
        self.norm_weight = kernel.input("f32", *norm_shape, unit=("f32", lanes)) if heads.norm_epsilon else None
        factors, (width, element) = (heads.queries + heads.keys) * heads.dim, cache_row(heads.dim, cache_type)
        self.smoothing = kernel.input("f32", factors, unit=("f32", lanes)) if spec.is_int8 else None
        self.cache = (kernel.in_place if writes else kernel.input)(element, "cache_rows", width, unit=unit)
        self.scales = kernel.alias(self.cache, ("f32", 0)) if spec.is_int8 else None

    def field(self, token: Value, column: Column) -> Value:
        return self.metadata.load(token * len(Column) + column).to("index")

    def head_start(self, token: Value, head: Value) -> Value:
        """Return a head's offset in `qkv`, whose heads are numbered through queries, keys and values."""
        place = head + head.min(self.heads.queries) if self.heads.has_gates else head
        return token * self.heads.in_width + place * self.heads.dim

    def norm_start(self, token: Value, head: Value) -> Value:
        return (
            token * (self._norm_width * self.heads.per_token_norm)
            + (head // self.heads.queries).min(1) * self.heads.dim
        )

    def query_scale(self, token: Value, unit: float = 1) -> Value:
        """Return the factor on a token's scores, times `unit`. After an eviction it grows with the token's rank."""
        heads = self.heads
        scale = self.kernel.constant(heads.softmax_scale * unit, "f32")
        if not heads.query_growth:
            return scale
        visible = VisibleSlots(self, token)
        place = visible.sinks.equals(0).select(self.field(token, Column.POSITION), visible.count - 1)
        rounds = (place // heads.original_context + 1).to("i32").to("f32")
        return scale * (rounds.apply("math.log") * heads.query_growth + 1)

    def key_row(self, slot: Value, head: Value) -> Value:
        return (slot // PAGE * (2 * self.heads.keys) + head) * PAGE + slot % PAGE

    def new_key_row(self, token: Value, head: Value) -> Value:
        return self.key_row(self.field(token, Column.WRITE_SLOT), head)

    def row_start(self, row: Value, units: int) -> Value:
        """Return where a key's row starts in the cache, if its numbers take so many of the cache's units."""
        return row * units + row // PAGE * self._scale_units(units) if self.scales else row * units

    def key_to_value(self, units: int) -> int:
        """Return how far a value is behind its key, in the same units."""
        return self.heads.keys * (PAGE * units + (self._scale_units(units) if self.scales else 0))

    def scale_place(self, row: Value, is_value: bool) -> Value:
        """Return where the scale of a key's row, or that of its value, is in `scales`."""
        words = self.heads.dim // 4
        return (row // PAGE * (PAGE * words) + row).to("index") + (PAGE * words + is_value * self.key_to_value(words))

    def _scale_units(self, units: int) -> int:
        return 4 * PAGE * units // self.heads.dim


def to_int8(x: Value, peak: Value) -> tuple[Value, Value]:
    """Round part of a row whose largest magnitude is `peak`. Return i32 with the codes as low bytes, and the scale."""
    return x.fma(peak.like(127) / peak.max(1e-30), x.like(ROUNDER)).view("i32"), peak * (1 / 127)


def packed_word(codes: Sequence[Value]) -> Value:
    return total([(each & 255) << 8 * at for at, each in enumerate(codes)])


def unpacked_word(word: Value, scale: Value) -> Value:
    """Return the four numbers that a word of codes stands for."""
    return vector_of([(word << 24 - 8 * at).apply("arith.shrsi", 24).to("f32") for at in range(4)]) * scale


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
