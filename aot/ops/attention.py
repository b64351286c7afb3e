"""Attention for one layer: rotate, write the new keys and values to the cache, then read what each token may see.

Keys are cached already rotated to their position. RoPE depends only on distances, so after an eviction the recent
keys are still right, and only the sinks need the query turned differently: to its rank among the tokens it reads.
"""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels import attention as kernels
from aot.kernels.attention import NEVER, Heads
from aot.kernels.isa import ISAS
from aot.ops.glue import LIBRARY, PORTABLE, call, returns, specialize, token_count
from runtime.manifest import PAGE, Column


def attention(
    qkv: Tensor, rotations: Tensor, table: Tensor, cache: Tensor, read_slots: Tensor, heads: Heads, lowering: str
) -> tuple[Tensor, Tensor]:
    """Gives the updated cache and f32 `[T, heads.out_width]`.

    `qkv` is f32 `[T, heads.in_width]`. `rotations` is f32 `[T, 2, head_dim]`: cosines then sines, for each token's
    position and for its rank. `table` and `cache` are described in `runtime.manifest`; `read_slots` is i32 `[S]`.
    """
    if lowering == PORTABLE:
        return reference(qkv, rotations, table, cache, read_slots, heads)
    return slot_attention(qkv, rotations, table, cache, read_slots, heads.queries, heads.keys, lowering)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), rotation[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def reference(
    qkv: Tensor, rotations: Tensor, table: Tensor, cache: Tensor, read_slots: Tensor, heads: Heads
) -> tuple[Tensor, Tensor]:
    """Traced as it stands, this is also the portable lowering. It scores all of `read_slots` and masks."""

    def rows(slots: Tensor) -> Tensor:  # [N] -> [N, 2 * kv_heads]. IREE 3.14 cannot index with i32.
        slots = slots.long()[:, None]
        page = torch.div(slots, PAGE, rounding_mode="trunc")
        return slots + (page * (2 * heads.keys - 1) + torch.arange(2 * heads.keys, device=slots.device)) * PAGE

    def stretch(start: Column, length: Column) -> Tensor:  # [T, S]
        offsets = torch.arange(read_slots.shape[0], device=table.device) - table[:, start, None].long()
        return (offsets >= 0).logical_and(offsets < table[:, length, None].long())

    def score(rotation: Tensor) -> Tensor:
        queries = _rotate(q, rotation).unflatten(1, (heads.keys, -1)) * heads.dim**-0.5
        return torch.einsum("tkgd,skd->kgts", queries, keys)

    counts = [heads.queries, heads.keys, heads.keys]
    q, k, v = qkv[:, : sum(counts) * heads.dim].unflatten(1, (-1, heads.dim)).split(counts, 1)
    new = torch.cat([_rotate(k, rotations[:, 0]), v], 1).to(cache.dtype)
    # `index_put_`, or a read before this write, makes IREE 3.14 copy the whole cache.
    cache = cache.index_put((rows(table[:, Column.WRITE_SLOT]).flatten(),), new.flatten(0, 1))
    keys, values = (cache[each].float() for each in rows(read_slots).chunk(2, 1))
    scores = torch.where(stretch(Column.START, Column.SINKS), score(rotations[:, 1]), score(rotations[:, 0]))
    visible = stretch(Column.START, Column.LENGTH).logical_or(stretch(Column.TAIL_START, Column.TAIL_LENGTH))
    mixed = torch.einsum("kgts,skd->tkgd", torch.where(visible, scores, NEVER).softmax(-1), values).flatten(1)
    return cache, torch.nn.functional.pad(mixed, (0, heads.out_width - heads.queries * heads.dim))


class _SlotAttention(CustomOp):
    signature = (
        "slot_attention(Tensor qkv, Tensor rotations, Tensor table, Tensor cache, Tensor read_slots,"
        " int queries, int keys, str lowering) -> (Tensor, Tensor)"
    )

    def select(self, selection: Any) -> None:
        qkv, _, _, cache, _ = tensors = [selection.arg_tensor(i) for i in range(5)]
        specialize(*tensors)
        heads = Heads(selection.attr_int(5).v, selection.attr_int(6).v, cache.t.shape[1])
        selection.attr_str(7)
        returns(selection, cache.t.dtype, *cache.t.shape)
        returns(selection, torch.float32, qkv.t.shape[0], heads.out_width)

    def eager_execute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        qkv, rotations, table, cache, read_slots, queries, keys, _ = arguments
        return reference(qkv, rotations, table, cache, read_slots, Heads(queries, keys, cache.shape[1]))

    def generate(self, selection: Any, builder: Any) -> None:
        queries, keys, lowering = (each.v for each in selection.arg_descs[5:])
        tokens, example = token_count(selection.arg_descs[0].t), selection.arg_descs[3].t
        precision = "f16" if example.dtype == torch.float16 else "f32"
        variant = (ISAS[lowering], Heads(queries, keys, example.shape[1]), tokens, precision)
        *inputs, cache, read_slots = builder.arg_bindings[:5]
        if tokens == 1:
            cache, mixed = call(builder, kernels.attend(*variant), *inputs, cache, read_slots)
        else:
            (cache,) = call(builder, kernels.write(*variant), *inputs, cache)
            (mixed,) = call(builder, kernels.attend(*variant), *inputs, cache, read_slots)
        builder.yield_results(cache, mixed)


slot_attention = CustomOp.register(_SlotAttention, library=LIBRARY)
