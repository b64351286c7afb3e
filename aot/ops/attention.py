"""Attention for one layer: rotate, write the new keys and values to the cache, then read what each token may see.

Keys are cached already rotated to their position. RoPE depends only on distances, so after an eviction the recent
keys are still right, and only the sinks need the query rotated differently: to its rank among the tokens it reads.
"""

import torch
from torch import Tensor

from aot.kernels.heads import MASKED, AttentionSpec, Heads
from aot.kernels.lowering import Emit, Lowering, Ref
from aot.ops.custom_op import ELEMENTS, Args, Op
from aot.ops.linear import rms_norm
from runtime.format.manifest import PAGE, Column


def attention(
    qkv: Tensor,
    rotations: Tensor,
    metadata: Tensor,
    norm_weight: Tensor | None,
    cache: Tensor,
    read_slots: Tensor,
    heads: Heads,
    lowering: str,
) -> tuple[Tensor, Tensor]:
    """Return the updated cache, and attention's output as f32 `[T, heads.out_width]`.

    `qkv` is f32 `[T, heads.in_width]`, and `read_slots` i32 `[S]`. If heads have a norm, `norm_weight` is f32
    `[2, head_dim]`, for queries then keys, and may have a first axis for the tokens.
    `inputs.py` describes `rotations`, and `runtime.format.manifest` the token metadata and the cache.
    """
    constants = (heads.queries, heads.keys, heads.norm_epsilon, heads.softmax_scale)
    return _paged_attention(qkv, rotations, metadata, norm_weight, cache, read_slots, *constants, lowering)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    cos, sin = rotation[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _heads(args: Args) -> Heads:
    per_token_norm = args.norm_weight is not None and len(args.norm_weight.shape) == 3
    return Heads(args.queries, args.keys, args.cache.shape[1], args.epsilon, per_token_norm, args.scale)


class _PagedAttention(Op):
    signature = (
        "paged_attention(Tensor qkv, Tensor rotations, Tensor metadata, Tensor? norm_weight, Tensor cache,"
        " Tensor read_slots, int queries, int keys, float epsilon, float scale) -> (Tensor, Tensor)"
    )

    def reference(self, args: Args) -> tuple[Tensor, Tensor]:
        """Score all of `read_slots` and mask, where the kernels read only what a token sees."""
        heads, metadata = _heads(args), args.metadata
        by_position, by_rank = args.rotations.unbind(1)

        def cache_rows(slots: Tensor) -> Tensor:  # [N] -> [N, 2 * kv_heads]
            slots = slots.long()[:, None]
            return (slots // PAGE * 2 * heads.keys + torch.arange(2 * heads.keys)) * PAGE + slots % PAGE

        def in_span(start: Column, length: Column) -> Tensor:  # [T, S]
            offsets = torch.arange(len(args.read_slots)) - metadata[:, start, None]
            return (offsets >= 0) & (offsets < metadata[:, length, None])

        def score(rotation: Tensor) -> Tensor:
            queries = _rotate(q, rotation).unflatten(1, (heads.keys, -1)) * heads.softmax_scale
            return torch.einsum("tkgd,skd->kgts", queries, keys)

        counts = [heads.queries, heads.keys, heads.keys]
        q, k, v = args.qkv[:, : sum(counts) * heads.dim].unflatten(1, (-1, heads.dim)).split(counts, 1)
        if args.norm_weight is not None:
            pairs = zip((q, k), args.norm_weight.split(1, -2), strict=True)
            q, k = (rms_norm(x, weight, heads.norm_epsilon, heads.dim) for x, weight in pairs)
        new = torch.cat([_rotate(k, by_position), v], 1).to(args.cache.dtype)
        cache = args.cache.index_put((cache_rows(metadata[:, Column.WRITE_SLOT]).flatten(),), new.flatten(0, 1))
        keys, values = (cache[each].float() for each in cache_rows(args.read_slots).chunk(2, 1))
        scores = torch.where(in_span(Column.START, Column.SINKS), score(by_rank), score(by_position))
        visible = in_span(Column.START, Column.LENGTH) | in_span(Column.TAIL_START, Column.TAIL_LENGTH)
        out = torch.einsum("kgts,skd->tkgd", torch.where(visible, scores, MASKED).softmax(-1), values).flatten(1)
        return cache, torch.nn.functional.pad(out, (0, heads.out_width - heads.queries * heads.dim))

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        inputs = [args.qkv, args.rotations, args.metadata, args.norm_weight]
        spec = AttentionSpec(_heads(args), args.qkv.rows(), ELEMENTS[args.cache.dtype])
        return lowering.attention(emit, spec, inputs, args.cache, args.read_slots)


_paged_attention = _PagedAttention.define()
