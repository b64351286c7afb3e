"""Attention for one layer: rotate, write the new keys and values to the cache, then read what each token may see.

Keys are cached already rotated to their position. RoPE depends only on distances, so after an eviction the recent
keys are still right, and only the sinks need the query turned differently: to its rank among the tokens it reads.
"""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels.cpu import attention as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.gpu import attention as gpu
from aot.kernels.heads import NEVER, Heads
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.ops.linear import rms_norm
from aot.targets import GPU
from runtime.format.manifest import PAGE, Column


def attention(
    qkv: Tensor,
    rotations: Tensor,
    table: Tensor,
    gains: Tensor | None,
    cache: Tensor,
    read_slots: Tensor,
    heads: Heads,
    lowering: str,
) -> tuple[Tensor, Tensor]:
    """Gives the updated cache and f32 `[T, heads.out_width]`.

    `qkv` is f32 `[T, heads.in_width]`. `gains` is f32 `[2, head_dim]`, for queries then keys, if heads have a norm;
    it may have a first axis for the tokens.
    `rotations` is described in `inputs.py`, and `table` and `cache` in `runtime.format.manifest`.
    `read_slots` is i32 `[S]`.
    """
    shape = (heads.queries, heads.keys, heads.norm_epsilon, heads.softmax_scale)
    return slot_attention(qkv, rotations, table, gains, cache, read_slots, *shape, lowering)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), rotation[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _reference(
    qkv: Tensor, rotations: Tensor, table: Tensor, gains: Tensor | None, cache: Tensor, read_slots: Tensor, heads: Heads
) -> tuple[Tensor, Tensor]:
    """Unlike the kernels, it scores all of `read_slots` and masks."""

    def rows(slots: Tensor) -> Tensor:  # [N] -> [N, 2 * kv_heads]
        slots = slots.long()[:, None]
        return (slots // PAGE * 2 * heads.keys + torch.arange(2 * heads.keys)) * PAGE + slots % PAGE

    def stretch(start: Column, length: Column) -> Tensor:  # [T, S]
        offsets = torch.arange(len(read_slots)) - table[:, start, None]
        return (offsets >= 0) & (offsets < table[:, length, None])

    def score(rotation: Tensor) -> Tensor:
        queries = _rotate(q, rotation).unflatten(1, (heads.keys, -1)) * heads.softmax_scale
        return torch.einsum("tkgd,skd->kgts", queries, keys)

    counts = [heads.queries, heads.keys, heads.keys]
    q, k, v = qkv[:, : sum(counts) * heads.dim].unflatten(1, (-1, heads.dim)).split(counts, 1)
    if gains is not None:
        pairs = zip((q, k), gains.split(1, -2), strict=True)
        q, k = (rms_norm(x, gain, heads.norm_epsilon, heads.dim) for x, gain in pairs)
    new = torch.cat([_rotate(k, rotations[:, 0]), v], 1).to(cache.dtype)
    cache = cache.index_put((rows(table[:, Column.WRITE_SLOT]).flatten(),), new.flatten(0, 1))
    keys, values = (cache[each].float() for each in rows(read_slots).chunk(2, 1))
    scores = torch.where(stretch(Column.START, Column.SINKS), score(rotations[:, 1]), score(rotations[:, 0]))
    visible = stretch(Column.START, Column.LENGTH) | stretch(Column.TAIL_START, Column.TAIL_LENGTH)
    mixed = torch.einsum("kgts,skd->tkgd", torch.where(visible, scores, NEVER).softmax(-1), values).flatten(1)
    return cache, torch.nn.functional.pad(mixed, (0, heads.out_width - heads.queries * heads.dim))


class _SlotAttention(CustomOp):
    signature = (
        "slot_attention(Tensor qkv, Tensor rotations, Tensor table, Tensor? gains, Tensor cache, Tensor read_slots,"
        " int queries, int keys, float epsilon, float scale, str lowering) -> (Tensor, Tensor)"
    )

    def select(self, selection: Any) -> None:
        qkv, rotations, table, cache, _ = (selection.arg_tensor(i) for i in (0, 1, 2, 4, 5))
        specialize(qkv, rotations, table, selection.arg_optional_tensor(3))
        cache.specialize_dims(1)  # Its length, like that of the slots, may be only nominal.
        heads = Heads(selection.attr_int(6).v, selection.attr_int(7).v, cache.t.shape[1])
        selection.attr_float(8), selection.attr_float(9), selection.attr_str(10)
        selection.return_new_tensor(list(cache.t.shape), cache.t.dtype).specialize_dims(1)
        returns(selection, torch.float32, qkv.t.shape[0], heads.out_width)

    def eager_execute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        qkv, rotations, table, gains, cache, read_slots, queries, keys, epsilon, scale, _ = arguments
        heads = Heads(queries, keys, cache.shape[1], epsilon, scale=scale)
        return _reference(qkv, rotations, table, gains, cache, read_slots, heads)

    def generate(self, selection: Any, builder: Any) -> None:
        queries, keys, epsilon, scale, lowering = (each.v for each in selection.arg_descs[6:])
        tokens, example = token_count(selection.arg_descs[0].t), selection.arg_descs[4].t
        precision = "f16" if example.dtype == torch.float16 else "f32"
        has_own_gains = bool(epsilon) and selection.arg_descs[3].t.ndim == 3
        variant = (Heads(queries, keys, example.shape[1], epsilon, has_own_gains, scale), tokens, precision)
        *inputs, cache, read_slots = (value for each in bound(selection, builder, 6) for value in each)
        if lowering == GPU:
            write, attend = gpu.write(*variant), gpu.attend(*variant)
        else:
            write, attend = cpu.write(ISAS[lowering], *variant), cpu.attend(ISAS[lowering], *variant)
        if tokens == 1 and lowering != GPU:
            cache, parts = call(builder, attend, *inputs, cache, read_slots)
            (mixed,) = call(builder, cpu.merge(ISAS[lowering], variant[0]), parts)
        else:
            (cache,) = call(builder, write, *inputs, cache)
            (mixed,) = call(builder, attend, *inputs, cache, read_slots)
        builder.yield_results(cache, mixed)


slot_attention = CustomOp.register(_SlotAttention, library=LIBRARY)
