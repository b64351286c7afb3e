"""Attention for one layer: rotate, write the new keys and values to the cache, then read what each token may see.

Keys are cached already rotated to their position. RoPE depends only on distances, so after an eviction the recent
keys are still right, and only the sinks need the query rotated differently: to its rank among the tokens it reads.
"""

import json
from dataclasses import astuple

import torch
from torch import Tensor

from aot.kernels.blocks import gate_heads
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
    smoothing: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the updated cache, and attention's output as f32 `[T, heads.out_width]`.

    `qkv` is f32 `[T, heads.in_width]`, and `read_slots` i32 `[S]`. If heads have a norm, a row of `norm_weight` has
    the queries' weights and then any keys'. It and `sink_logits` have one row, or one for each token.
    An int8 cache comes with `smoothing`, a factor on each number of every rotated query and key.
    `inputs.py` describes `rotations`, and `runtime.format.manifest` the token metadata and the cache.
    """
    tensors = qkv, rotations, metadata, norm_weight, smoothing, cache, read_slots, sink_logits
    return _paged_attention(*tensors, json.dumps(astuple(heads)), lowering)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to as many of each head's first numbers as there are angles for."""
    a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def split_gates(qkv: Tensor, queries: int, dim: int) -> tuple[Tensor, Tensor]:
    """Return `qkv` without the gates that follow each of its queries, and their factors on attention's output."""
    both, rest = qkv.tensor_split([2 * queries * dim], -1)
    own, gates = (each.flatten(-2) for each in both.unflatten(-1, (queries, 2, dim)).unbind(-2))
    return torch.cat([own, rest], -1), gates.sigmoid()


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of each row in an int8 cache, and its scale."""
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales.clamp(min=1e-32)).round().to(torch.int8), scales


def write_rows(cache: Tensor, rows: Tensor, numbers: Tensor) -> None:
    if cache.dtype.is_floating_point:
        cache[rows] = numbers.to(cache.dtype)
        return
    for stored, new in zip(_int8_pages(cache), round_rows(numbers), strict=True):
        stored[rows // PAGE, rows % PAGE] = new


def read_rows(cache: Tensor, rows: Tensor) -> Tensor:
    if cache.dtype.is_floating_point:
        return cache[rows].float()
    codes, scales = (each[rows // PAGE, rows % PAGE] for each in _int8_pages(cache))
    return codes * scales


def _int8_pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    """View an int8 cache's codes and its scales, each as `[pages of one head, PAGE, width]`."""
    codes, scales = cache.view(len(cache) // PAGE, -1).tensor_split([-PAGE], 1)
    return codes.view(torch.int8).unflatten(1, (PAGE, -1)), scales.view(torch.float32)[..., None]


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
        "paged_attention(Tensor qkv, Tensor rotations, Tensor metadata, Tensor? norm_weight, Tensor? smoothing,"
        " Tensor cache, Tensor read_slots, Tensor? sink_logits, str heads) -> (Tensor, Tensor)"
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
            queries = (_rotate(q, rotation) * on_queries * _query_scales(heads, metadata)[:, None, None]).unflatten(
                1, (heads.keys, -1)
            )
            return torch.einsum("tkgd,skd->kgts", queries, keys)

        def part(first: int, count: int, norm: int) -> Tensor:
            x = qkv[:, first * heads.dim : (first + count) * heads.dim].unflatten(1, (count, heads.dim))
            if norm == 2:
                return rms_norm(x, torch.ones(()), heads.norm_epsilon, heads.dim) if heads.value_norm else x
            if args.norm_weight is None:
                return x
            return rms_norm(
                x, args.norm_weight.unflatten(1, (-1, 1, heads.dim))[:, norm], heads.norm_epsilon, heads.dim
            )

        smoothing = torch.ones((heads.queries + heads.keys) * heads.dim) if args.smoothing is None else args.smoothing
        on_queries, on_keys = smoothing.view(-1, heads.dim).split([heads.queries, heads.keys])
        qkv, gates = split_gates(args.qkv, heads.queries, heads.dim) if heads.has_gates else (args.qkv, 1)
        q, cache = part(0, heads.queries, 0), args.cache.clone()
        if heads.writes:
            k, v = part(heads.queries, heads.keys, 1), part(heads.first_value, heads.keys, 2)
            new = torch.cat([_rotate(k, by_position) * on_keys, v], 1)
            write_rows(cache, cache_rows(metadata[:, Column.WRITE_SLOT]), new)
        keys, values = read_rows(cache, cache_rows(args.read_slots)).chunk(2, 1)
        scores = torch.where(in_span(Column.START, Column.SINKS), score(by_rank), score(by_position))
        visible = in_span(Column.START, Column.LENGTH) | in_span(Column.TAIL_START, Column.TAIL_LENGTH)
        scores = torch.where(visible, scores, MASKED)
        if args.sink_logits is not None:
            sinks = args.sink_logits.T[: heads.queries].unflatten(0, (heads.keys, -1)).expand(scores.shape[:-1])
            scores = torch.cat([scores, sinks[..., None]], -1)
        out = torch.einsum("kgts,skd->tkgd", scores.softmax(-1)[..., : len(values)], values).flatten(1)
        return cache, torch.nn.functional.pad(out * gates, (0, heads.out_width - heads.queries * heads.dim))

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        inputs, sinks = [args.qkv, args.rotations, args.metadata, args.norm_weight, args.smoothing], args.sink_logits
        spec = AttentionSpec(
            _heads(args),
            args.qkv.rows(),
            "int8" if args.smoothing else ELEMENTS[args.cache.dtype],
            sinks and sinks.rows(),
        )
        cache, y = lowering.attention(emit, spec, AttentionRefs(inputs, args.cache, args.read_slots, sinks))
        if spec.heads.has_gates:
            (y,) = emit(gate_heads(lowering.new_kernel(), spec.tokens, spec.heads), y, args.qkv)
        return [cache, y]


_paged_attention = _PagedAttention.define()
