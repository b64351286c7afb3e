"""The one model: a stateless step of Llama, Mistral or Qwen. Its tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aot.config import ModelConfig
from aot.formats import FORMATS
from aot.kernels.heads import Heads
from aot.kernels.sparse import Joining
from aot.ops import inputs, tenants
from aot.ops.attention import attention
from aot.ops.linear import Norm, linear, normalized
from aot.ops.sparse import sparse_linear
from aot.panels import Panels, for_panels
from runtime.layout import GROUP, STRIP, Projections, projections, round_up
from runtime.manifest import table_format, usual_format
from runtime.sparsity import FIRST_COUNT, KINDS, kind_of

Own = tuple[Tensor, ...]  # Each token's tenant, and a Linear's arena. Empty in a build without tenants.


class Storage(NamedTuple):
    """Of a Linear's matrix."""

    form: str
    is_reordered: bool = False  # Its columns are in an order of their own, which the inputs are put into.


Plan = Mapping[str, Storage]  # By the names of the Linears that are not stored in the build's usual way.
USUAL: Plan = {}


class Rows(IntEnum):
    """Of a step's table. Each is a part of the one before."""

    ALL = 0
    FINISHED = auto()
    WANTED = auto()


@dataclass
class Tally:
    """Each sparse Linear replaces the rows, which `runtime/sparsity.py` describes."""

    rows: Tensor


def is_rule(name: str) -> bool:
    """Whether a parameter comes from the thresholds rather than the checkpoint."""
    return name.endswith((".rules", ".constants"))


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.epsilon, self.width = config.rms_norm_eps, config.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width

    def forward(self, x: Tensor, own: Own, lowering: str) -> Tensor:
        """Without tenants, a Linear after it can do this in passing."""
        if not own:
            return normalized(x, *self.operands(), lowering)
        return tenants.own_norm(x, self.weight, *own, self.epsilon, self.width, lowering)


class Linear(nn.Module):
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    order: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, storage: Storage, lowering: str, bias: bool = False, gated: bool = False
    ) -> None:
        super().__init__()
        self.form = self.stored_form = form = FORMATS[storage.form]
        self.lowering, self.gated, self.weight_count = lowering, gated, inputs * outputs * (2 if gated else 1)
        self.blocks = blocks = (
            round_up(outputs, GROUP) * (2 if gated else 1) // STRIP,
            round_up(inputs, GROUP) // GROUP,
        )
        self.register_buffer("weight", torch.empty(*blocks, *form.block_shape, dtype=form.dtype))
        scales = torch.empty(blocks[0], form.scale_rows(blocks[1]), STRIP, dtype=torch.float16)
        self.register_buffer("scales", scales if form.quantized else None)
        self.register_buffer("bias", torch.empty(blocks[0] * STRIP) if bias else None)
        self.register_buffer("order", torch.empty(inputs, dtype=torch.int32) if storage.is_reordered else None)

    def forward(
        self, x: Tensor, own: Own, norm: RMSNorm | None = None, addend: Tensor | None = None, tally: Tally | None = None
    ) -> Tensor:
        if norm and (own or self.order is not None):
            x, norm = norm(x, own, self.lowering), None
        ordered = x if self.order is None else inputs.reorder(x, self.order, self.lowering)
        if not own:
            return self._base(ordered, norm, addend, tally, is_all=True)
        weights: tuple[Tensor | None, ...] = (self.weight, self.scales)
        if self.order is not None or isinstance(self, SparseLinear):  # A delta sees every input, in its own order.
            weights, addend = (None, None), self._base(ordered, None, addend, tally, is_all=False)
        return tenants.delta_linear(
            x, *weights, self.bias, addend, *own, int(self.gated), self.form.name, self.lowering
        )

    def _base(self, x: Tensor, norm: RMSNorm | None, addend: Tensor | None, _: Tally | None, is_all: bool) -> Tensor:
        """Unless it `is_all`, the bias and the gate are left for after a tenant's delta."""
        operands = (norm.operands() if norm else None, self.bias if is_all else None, addend, self.gated and is_all)
        return linear(x, self.weight, self.scales, self.form, self.lowering, *operands)


class SparseLinear(Linear):
    """It has a mode and a threshold for each projection."""

    rules: Tensor
    constants: Tensor

    def __init__(self, shape: Projections, storage: Storage, lowering: str) -> None:
        super().__init__(shape.inputs, shape.outputs, storage, lowering, shape.has_bias, shape.is_gated)
        self.stored_form = form = for_panels(self.form)
        (strips, groups), rows = self.blocks, list(shape.rows.values())
        parts = [strips * STRIP // 2] * 2 if self.gated else [*rows[:-1], strips * STRIP - sum(rows[:-1])]
        self.panels = panels = Panels(form, tuple(parts), groups)
        self._width, self._column = shape.inputs, FIRST_COUNT + KINDS.index(kind_of(next(iter(shape.rows))))
        self.weight = torch.empty(panels.items, dtype=form.dtype)
        self.scales = torch.empty(panels.scale_rows * panels.rows, dtype=torch.float16) if form.quantized else None
        self.register_buffer("rules", torch.empty(len(parts), 2))
        self.register_buffer("constants", torch.empty(panels.rows))

    def _base(
        self, x: Tensor, norm: RMSNorm | None, addend: Tensor | None, tally: Tally | None, is_all: bool
    ) -> Tensor:
        assert tally
        gains, epsilon, _ = norm.operands() if norm else (None, 0.0, 0)
        joining = Joining.FOLLOW if not self.gated else Joining.SWIGLU if is_all else Joining.ALTERNATE
        tensors = (
            self.rules,
            tally.rows,
            self.weight,
            self.constants,
            self.scales,
            gains,
            self.bias if is_all else None,
        )
        shape = (self._width, self._column, " ".join(map(str, self.panels.parts)), joining.value)
        y, tally.rows = sparse_linear(x, *tensors, addend, epsilon, *shape, self.stored_form.name, self.lowering)
        return y


class Table(Linear):
    """The embedding, the head, or both. A tenant replaces one rather than adding to it."""

    def __init__(self, config: ModelConfig, storage: Storage, lowering: str) -> None:
        super().__init__(config.hidden_size, config.vocab_size, storage, lowering)

    def embed(self, table: Tensor, own: Own) -> Tensor:
        op = tenants.own_embed if own else inputs.embed
        return op(table, self.weight, self.scales, *own, self.form.name, self.lowering)

    def logits(self, x: Tensor, own: Own) -> Tensor:
        if not own:
            return self(x, own)
        return tenants.own_head(x, self.weight, self.scales, *own, self.form.name, self.lowering)


class Layer(nn.Module):
    qk_norm: Tensor | None

    def __init__(self, config: ModelConfig, plan: Plan, lowering: str, has_norm: bool, sparse: list[str]) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config) if has_norm else None, RMSNorm(config)
        self.register_buffer("qk_norm", torch.empty(2, config.head_dim) if config.qk_norm else None)
        self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj = (
            SparseLinear(each, plan[name], lowering)
            if name in sparse
            else Linear(each.inputs, each.outputs, plan[name], lowering, each.has_bias, each.is_gated)
            for name, each in projections(asdict(config)).items()
        )


class Decoder(nn.Module):
    """What the model and a draft head share: an embedding, and layers that read and write a cache."""

    rope_turns: Tensor

    def __init__(
        self,
        config: ModelConfig,
        quantization: str,
        precision: str,
        lowering: str,
        has_first_norm: bool = True,
        sparse: Collection[str] = (),
        plan: Plan = USUAL,
    ) -> None:
        """`sparse` names the Linears that have thresholds."""
        super().__init__()
        self.is_sparse, kinds = bool(sparse), projections(asdict(config))
        self.config, self.lowering, self.cache_dtype = config, lowering, FORMATS[precision].dtype
        epsilon = config.rms_norm_eps if config.qk_norm else 0.0
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, epsilon)
        self.usual, self.usual_table = (Storage(each(quantization, precision)) for each in (usual_format, table_format))
        self.embed_tokens = Table(config, plan.get("embed_tokens", self.usual_table), lowering)
        self.layers = nn.ModuleList(
            Layer(
                config,
                {each: plan.get(f"layers.{number}.{each}", self.usual) for each in kinds},
                lowering,
                has_first_norm or number > 0,
                [each for each in kinds if f"layers.{number}.{each}" in sparse],
            )
            for number in range(config.num_hidden_layers)
        )
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    @property
    def named_linears(self) -> dict[str, Linear]:
        return {name: each for name, each in self.named_modules() if isinstance(each, Linear)}

    @property
    def linears(self) -> list[Linear]:
        """In the order of their arenas."""
        return list(self.named_linears.values())

    @property
    def sizes(self) -> dict[str, int]:
        """Of each parameter, in bytes."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    @property
    def bits_per_weight(self) -> float:
        """In all: with scales, norms and padding, over the matrices' weights."""
        return 8 * sum(self.sizes.values()) / sum(each.weight_count for each in self.linears)

    def own(self, linear: Linear, tenancy: Sequence[Tensor], rows: Rows) -> Own:
        return (tenancy[rows], tenancy[len(Rows) + self.linears.index(linear)]) if tenancy else ()

    def pick(self, x: Tensor, rows: Tensor) -> Tensor:
        """The entry point for one token has nothing to choose."""
        is_one = all(isinstance(size, int) and size == 1 for size in (x.shape[0], rows.shape[0]))
        return x if is_one else inputs.pick(x, rows, self.lowering)

    def decode(
        self,
        x: Tensor,
        table: Tensor,
        read_slots: Tensor,
        finished: Tensor,
        caches: list[Tensor],
        tenancy: Sequence[Tensor] = (),
        tally: Tally | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives the last layer's output for the `finished` rows, and the updated caches."""
        rotations, updated = inputs.rotations(table, self.rope_turns, self.lowering), []
        own = partial(self.own, tenancy=tenancy, rows=Rows.ALL)
        for layer, cache in zip(self.layers.children(), caches, strict=True):
            assert isinstance(layer, Layer)
            qkv, gains = layer.qkv_proj(x, own(layer.qkv_proj), norm=layer.input_layernorm, tally=tally), layer.qk_norm
            if tenancy and gains is not None:
                gains = tenants.own_head_gains(gains, *own(layer.qkv_proj), self.lowering)
            cache, mixed = attention(qkv, rotations, table, gains, cache, read_slots, self.heads, self.lowering)
            updated.append(cache)
            if len(updated) == len(caches):  # The cache is complete, so the other rows matter no more.
                x, mixed, own = self.pick(x, finished), self.pick(mixed, finished), partial(own, rows=Rows.FINISHED)
                if tally:
                    tally.rows = self.pick(tally.rows, finished)
            x = layer.o_proj(mixed, own(layer.o_proj), addend=x, tally=tally)
            inner = layer.gate_up_proj(x, own(layer.gate_up_proj), norm=layer.post_attention_layernorm, tally=tally)
            x = layer.down_proj(inner, own(layer.down_proj), addend=x, tally=tally)
        return x, updated


class Model(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        quantization: str,
        precision: str,
        lowering: str,
        sparse: Collection[str] = (),
        plan: Plan = USUAL,
    ) -> None:
        super().__init__(config, quantization, precision, lowering, sparse=sparse, plan=plan)
        self.norm, head = RMSNorm(config), plan.get("lm_head", self.usual_table)
        self.lm_head = None if config.tie_word_embeddings else Table(config, head, lowering)

    def forward(
        self,
        table: Tensor,
        read_slots: Tensor,
        finished: Tensor,
        wanted: Tensor,
        caches: list[Tensor],
        tenancy: Sequence[Tensor] = (),
        tally: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Gives f32 logits, f32 states after the final norm, any tally, and then the updated caches. Widths are padded.

        The states and the tally are of the `finished` rows of `table`, and the logits of the `wanted` rows of those.
        `tenancy` is empty, or the tenants of each of `Rows`, and then an arena for each Linear in order.
        `tally` is empty unless the model is sparse.
        """
        counted = Tally(*tally) if tally else None
        x = self.embed_tokens.embed(table, self.own(self.embed_tokens, tenancy, Rows.ALL))
        x, updated = self.decode(x, table, read_slots, finished, caches, tenancy, counted)
        head = self.lm_head or self.embed_tokens
        states = self.norm(x, self.own(head, tenancy, Rows.FINISHED), self.lowering)
        logits = head.logits(self.pick(states, wanted), self.own(head, tenancy, Rows.WANTED))
        return logits, states, *([counted.rows] if counted else []), *updated
