"""How CPU attention adds up, which both of its kernels follow to the bit.

A token walks its keys in order of rank, a block at a time, with a running softmax in powers of two. A model with few
heads deals the blocks out to several of those, its *parts*, so that more cores can work on one token's long context.
"""

from aot.kernels.heads import Heads
from aot.kernels.vectors import Value, largest_divisor

BLOCK = 64


def team_size(heads: Heads) -> int:
    """Query heads that share each load of a key or value."""
    return largest_divisor(heads.queries // heads.keys, 4)


def part_count(heads: Heads) -> int:
    """Workers claim eight workgroups at a time once there are eight for each, so 16 to 31 would divide badly by two."""
    teams = heads.queries // team_size(heads)
    return min(4, 15 // teams) if teams < 8 else -(-32 // teams)


def merging(peak: Value, other: Value) -> tuple[Value, Value, Value]:
    """The higher of two softmaxes' peak scores, and the factor for each one's sums."""
    top = peak.max(other)
    return top, (peak - top).exp2(), (other - top).exp2()
