"""What the attention kernels of every backend share: the heads' shape, the operands and the cache's addressing."""

from dataclasses import dataclass
from functools import partial

from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import Value
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import PAGE, Column

NEVER = -1e30  # The score of a key that is not seen.


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    norm_epsilon: float = 0.0  # If not 0, each query and key head goes through RMSNorm before RoPE, as in Qwen 3.
    has_own_gains: bool = False  # Whether that norm's gains are given for each token.
    scale: float | None = None  # The factor on query-key products. None means `dim ** -0.5`.

    @property
    def softmax_scale(self) -> float:
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def in_width(self) -> int:
        """Of the q, k and v projections side by side, padded."""
        return round_up((self.queries + 2 * self.keys) * self.dim, GROUP)

    @property
    def out_width(self) -> int:
        return round_up(self.queries * self.dim, GROUP)


class Operands:
    """`qkv, rotations, table, gains if any, cache`: what the kernels that write and read the cache begin with."""

    def __init__(
        self, kernel: Kernel, heads: Heads, tokens: Dim, precision: str, writes: bool, cache_lanes: int = 0
    ) -> None:
        self.kernel, self.heads = kernel, heads
        self.qkv = kernel.input("f32", tokens, heads.in_width)
        self.rotations = kernel.input("f32", tokens, 2, heads.dim)
        self.table = kernel.input("i32", tokens, len(Column))
        gains_shape = (tokens, 2, heads.dim) if heads.has_own_gains else (2, heads.dim)
        self.gains = kernel.input("f32", *gains_shape) if heads.norm_epsilon else None
        bind = kernel.in_place if writes else partial(kernel.input, unit=(precision, cache_lanes))
        self.cache = bind(precision, "cache_rows", heads.dim)
        self.key_to_value = heads.keys * PAGE * heads.dim

    def field(self, token: Value, column: Column) -> Value:
        return self.table.load(token * len(Column) + column).to("index")

    def head_start(self, token: Value, head: Value) -> Value:
        """In `qkv`, whose heads are numbered through queries, keys and values."""
        return token * self.heads.in_width + head * self.heads.dim

    def gains_start(self, token: Value, head: Value) -> Value:
        return (token * (2 * self.heads.has_own_gains) + (head // self.heads.queries).min(1)) * self.heads.dim

    def key_row(self, slot: Value, head: Value) -> Value:
        return (slot // PAGE * (2 * self.heads.keys) + head) * PAGE + slot % PAGE

    def new_key_start(self, token: Value, head: Value) -> Value:
        return self.key_row(self.field(token, Column.WRITE_SLOT), head) * self.heads.dim


class Reading:
    """The slots that one token attends to, in order of rank."""

    def __init__(self, operands: Operands, token: Value) -> None:
        self._start, self._length = operands.field(token, Column.START), operands.field(token, Column.LENGTH)
        self._tail = operands.field(token, Column.TAIL_START)
        self.count = self._length + operands.field(token, Column.TAIL_LENGTH)
        self.sinks = operands.field(token, Column.SINKS)

    def stretch_end(self, rank: Value) -> Value:
        """The rank after the last of the stretch that holds this one."""
        return rank.below(self._length).select(self._length, self.count)

    def place(self, rank: Value) -> Value:
        """In `read_slots`."""
        return rank.below(self._length).select(self._start + rank, self._tail + rank - self._length)
