"""Finds the factors that let an int8 cache hold keys whose channels differ widely in size.

A key has one scale, so a channel that is always large would leave the others few levels. Dividing a channel of the keys
by some factor, and multiplying the queries' by the same, changes no score (as in QServe's SmoothAttention). Such
channels are large for every token, so the known answer's few tokens find them.
"""

import torch
from torch import Tensor

from aot.ops.attention import round_rows, split_gates
from aot.ops.linear import rms_norm
from runtime.format.stages import Attention

# The power of a key channel's size in its factor. The rest is the inverse of the queries'. On SmolLM2, 1 has four
# times the KL of this, and 1/2 a third more.
_KEYS_POWER = 0.75


class Smoothing:
    """One layer's factors, from some tokens' output of its `qkv_proj`."""

    def __init__(self, spec: Attention, qkv: Tensor, norm_weight: Tensor | None, epsilon: float) -> None:
        self._spec = spec
        queries = split_gates(qkv, spec.num_heads, spec.head_dim)[0] if spec.has_output_gate else qkv
        parts = queries[:, : spec.num_heads * spec.head_dim].unflatten(1, (-1, spec.head_dim)), self._rows(qkv)[0]
        self._key_gains = torch.ones(())
        if norm_weight is not None:
            on_queries, self._key_gains = norm_weight.view(2, -1)
            parts = (
                rms_norm(parts[0], on_queries, epsilon, spec.head_dim),
                rms_norm(parts[1], self._key_gains, epsilon, spec.head_dim),
            )
        of_queries, of_keys = map(self._sizes, parts)
        self._divisors = of_keys**_KEYS_POWER / of_queries ** (1 - _KEYS_POWER)

    @property
    def factors(self) -> Tensor:
        """The layer's `smoothing`: a factor for each query head's numbers, and then for each key head's."""
        group = self._spec.num_heads // self._spec.num_kv_heads
        return torch.cat([self._divisors.repeat_interleave(group, 0), 1 / self._divisors]).flatten()

    def round_in_place(self, qkv: Tensor) -> None:
        """Give keys and values about the errors that the cache will, although they are not normed or rotated yet."""
        for rows, gains in zip(
            self._rows(qkv), [self._key_gains.abs().clamp(min=1e-9) / self._divisors, torch.ones(())], strict=False
        ):
            codes, scales = round_rows(rows * gains)
            rows.copy_(codes * scales / gains)

    def _rows(self, qkv: Tensor) -> list[Tensor]:
        """View the keys, and any values of their own, as `[tokens, kv_heads, head_dim]`."""
        spec = self._spec
        start, count = spec.num_heads * spec.head_dim * (1 + spec.has_output_gate), 1 if spec.keys_are_values else 2
        rows = qkv[:, start : start + count * spec.num_kv_heads * spec.head_dim]
        return [*rows.unflatten(1, (count, spec.num_kv_heads, spec.head_dim)).unbind(1)]

    def _sizes(self, heads: Tensor) -> Tensor:
        """Return each channel's root mean square, by key head. RoPE mixes the two channels of a pair."""
        squares = heads.double().square().unflatten(1, (self._spec.num_kv_heads, -1)).mean((0, 2))
        first, second, rest = squares.tensor_split([len(self._spec.inv_freq), 2 * len(self._spec.inv_freq)], 1)
        squares = torch.cat([*[(first + second) / 2] * 2, rest], 1)
        return (squares + 1e-12 * squares.mean() + 1e-30).sqrt().float()
