"""Attention for one layer: rotate, write the new keys and values to the cache, then read what each token may see.

Keys are cached already rotated to their position. RoPE depends only on distances, so after an eviction the recent
keys are still right, and only the sinks need the query rotated differently: to its rank among the tokens it reads.
"""

import json
from dataclasses import astuple

import torch
from torch import Tensor

from aot.kernels.heads import MASKED, AttentionSpec, Heads
from aot.kernels.lowering import AttentionRefs, Emit, Lowering, Ref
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
    sink_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the updated cache, and attention's output as f32 `[T, heads.out_width]`.

    `qkv` is f32 `[T, heads.in_width]`, and `read_slots` i32 `[S]`. If heads have a norm, a row of `norm_weight` has
    the queries' weights and then any keys'. It and `sink_logits` have one row, or one for each token.
    `inputs.py` describes `rotations`, and `runtime.format.manifest` the token metadata and the cache.
    """
    tensors = qkv, rotations, metadata, norm_weight, cache, read_slots, sink_logits
    return _paged_attention(*tensors, json.dumps(astuple(heads)), lowering)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to as many of each head's first numbers as there are angles for."""
    a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    return rotate(x, *rotation[:, None].chunk(2, -1))


def _heads(args: Args) -> Heads:
    return Heads(*json.loads(args.heads))


def _query_scales(heads: Heads, metadata: Tensor) -> Tensor:
    rank = metadata[:, Column.LENGTH] + metadata[:, Column.TAIL_LENGTH] - 1
    places = rank.where(metadata[:, Column.SINKS] > 0, metadata[:, Column.POSITION])
    return heads.softmax_scale * (1 + heads.query_growth * (places // (heads.original_context or 1)).log1p())


class _PagedAttention(Op):
    signature = (
        "paged_attention(Tensor qkv, Tensor rotations, Tensor metadata, Tensor? norm_weight, Tensor cache,"
        " Tensor read_slots, Tensor? sink_logits, str heads) -> (Tensor, Tensor)"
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
            queries = (_rotate(q, rotation) * _query_scales(heads, metadata)[:, None, None]).unflatten(
                1, (heads.keys, -1)
            )
            return torch.einsum("tkgd,skd->kgts", queries, keys)

        def part(first: int, count: int, norm: int) -> Tensor:
            x = args.qkv[:, first * heads.dim : (first + count) * heads.dim].unflatten(1, (count, heads.dim))
            if norm == 2:
                return rms_norm(x, torch.ones(()), heads.norm_epsilon, heads.dim) if heads.value_norm else x
            if args.norm_weight is None:
                return x
            return rms_norm(
                x, args.norm_weight.unflatten(1, (-1, 1, heads.dim))[:, norm], heads.norm_epsilon, heads.dim
            )

        q, cache = part(0, heads.queries, 0), args.cache.clone()
        if heads.writes:
            k, v = part(heads.queries, heads.keys, 1), part(heads.first_value, heads.keys, 2)
            new = torch.cat([_rotate(k, by_position), v], 1).to(cache.dtype)
            cache[cache_rows(metadata[:, Column.WRITE_SLOT]).flatten()] = new.flatten(0, 1)
        keys, values = (cache[each].float() for each in cache_rows(args.read_slots).chunk(2, 1))
        scores = torch.where(in_span(Column.START, Column.SINKS), score(by_rank), score(by_position))
        visible = in_span(Column.START, Column.LENGTH) | in_span(Column.TAIL_START, Column.TAIL_LENGTH)
        scores = torch.where(visible, scores, MASKED)
        if args.sink_logits is not None:
            sinks = args.sink_logits.T[: heads.queries].unflatten(0, (heads.keys, -1)).expand(scores.shape[:-1])
            scores = torch.cat([scores, sinks[..., None]], -1)
        out = torch.einsum("kgts,skd->tkgd", scores.softmax(-1)[..., : len(values)], values).flatten(1)
        return cache, torch.nn.functional.pad(out, (0, heads.out_width - heads.queries * heads.dim))

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        inputs, sinks = [args.qkv, args.rotations, args.metadata, args.norm_weight], args.sink_logits
        spec = AttentionSpec(_heads(args), args.qkv.rows(), ELEMENTS[args.cache.dtype], sinks and sinks.rows())
        return lowering.attention(emit, spec, AttentionRefs(inputs, args.cache, args.read_slots, sinks))


_paged_attention = _PagedAttention.define()
