"""The one model: a stateless step of Llama, Mistral, Mixtral or Qwen, made of the Linears in `linears.py`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from enum import IntEnum, auto
from functools import partial

import torch
from torch import Tensor, nn

from aot.architectures.config import ModelConfig
from aot.kernels.heads import Heads
from aot.model.experts import new_linear
from aot.model.linears import Linear, Own, RMSNorm, Storage, Table, Tally
from aot.ops import inputs, routing, tenants
from aot.ops.attention import attention
from aot.quant.formats import F32, FORMATS
from runtime.format.layout import ROUTER, banks, projections
from runtime.format.manifest import table_format, usual_format

Plan = Mapping[str, Storage]  # By the names of the matrices that are not stored in the build's usual way.
USUAL: Plan = {}


class Rows(IntEnum):
    """Of a step's table. Each is a part of the one before."""

    ALL = 0
    FINISHED = auto()
    WANTED = auto()


class Layer(nn.Module):
    qk_norm: Tensor | None
    rules: Tensor | None  # The ratio and the magnitude under which experts are skipped.

    def __init__(
        self, config: ModelConfig, plan: Plan, lowering: str, has_norm: bool, sparse: list[str], skips: bool
    ) -> None:
        """`plan` has all of the layer's matrices."""
        super().__init__()
        self.config, self.lowering = config, lowering
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config) if has_norm else None, RMSNorm(config)
        self.register_buffer("qk_norm", torch.empty(2, config.head_dim) if config.qk_norm else None)
        self.register_buffer("rules", torch.empty(2) if skips else None)
        linears = {}
        for kind, shapes in banks(asdict(config)).items():
            own = [name for name in plan if name.partition(".")[0] == kind]
            # A router is tiny, and the least error in it can send a token to another expert.
            wanted = [Storage(F32.name) if kind == ROUTER else plan[name] for name in own]
            linears[kind] = new_linear(shapes, wanted, any(name in sparse for name in own), lowering)
        self.qkv_proj, self.o_proj, self.router = linears["qkv_proj"], linears["o_proj"], linears.get(ROUTER)
        self.gate_up_proj, self.down_proj = linears["gate_up_proj"], linears["down_proj"]

    def feed_forward(self, x: Tensor, own: Callable[[Linear], Own], tally: Tally | None) -> Tensor:
        """Added to `x`."""
        if self.router:
            return self._mixture(x, self.router, own, tally)
        inner = self.gate_up_proj(x, own(self.gate_up_proj), norm=self.post_attention_layernorm, tally=tally)
        return self.down_proj(inner, own(self.down_proj), addend=x, tally=tally)

    def _mixture(self, x: Tensor, router: Linear, own: Callable[[Linear], Own], tally: Tally | None) -> Tensor:
        """Each token gets a row for each expert that it chooses, and the banks take the rows sorted by expert."""
        count, lowering, tenancy = self.config.num_local_experts, self.lowering, own(router)
        normed = self.post_attention_layernorm(x, tenancy, lowering)
        rule = (normed, self.rules, tally.rows) if tally and self.rules is not None else (None, None, None)
        choices, weights = routing.choose(
            router(normed, tenancy), *rule, count, self.config.num_experts_per_tok, lowering
        )
        routes = routing.Routes(*routing.sort_choices(choices, count, lowering))
        owners = routing.owners(tenancy[0], routes.sources, routes.experts, count, lowering) if tenancy else None
        y, counted = (
            inputs.pick(normed, routes.sources, lowering),
            tally and Tally(inputs.pick(tally.rows, routes.sources, lowering)),
        )
        for bank in (self.gate_up_proj, self.down_proj):
            y = bank(y, (owners, own(bank)[1]) if tenancy else (), tally=counted, routes=routes)
        if tally and counted:
            tally.rows = routing.count_up(tally.rows, counted.rows, routes.places, choices, count, lowering)
        return routing.combine(x, y, routes.places, weights, lowering)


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
        skips: bool = False,
    ) -> None:
        """`sparse` names the matrices that have thresholds. If it `skips`, experts are pruned."""
        super().__init__()
        self.has_tally, kinds = bool(sparse) or skips, projections(asdict(config))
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
                skips,
            )
            for number in range(config.num_hidden_layers)
        )
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    @property
    def named_linears(self) -> dict[str, Linear]:
        """One for each matrix, so a bank's members stand in its place."""
        named = dict[str, Linear]()
        for name, each in self.named_modules():
            if isinstance(each, Linear):
                named |= each.matrices(name)
        return named

    @property
    def linears(self) -> list[Linear]:
        """Those that are called, in the order of their arenas."""
        return [each for each in self.modules() if isinstance(each, Linear)]

    @property
    def sizes(self) -> dict[str, int]:
        """Of each parameter, in bytes."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    @property
    def bits_per_weight(self) -> float:
        """In all: with scales, norms and padding, over the matrices' weights."""
        return 8 * sum(self.sizes.values()) / sum(each.weight_count for each in self.named_linears.values())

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
            x = layer.feed_forward(x, own, tally)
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
        skips: bool = False,
    ) -> None:
        super().__init__(config, quantization, precision, lowering, sparse=sparse, plan=plan, skips=skips)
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
        `tally` is empty unless the model prunes inputs or experts.
        """
        counted = Tally(*tally) if tally else None
        x = self.embed_tokens.embed(table, self.own(self.embed_tokens, tenancy, Rows.ALL))
        x, updated = self.decode(x, table, read_slots, finished, caches, tenancy, counted)
        head = self.lm_head or self.embed_tokens
        states = self.norm(x, self.own(head, tenancy, Rows.FINISHED), self.lowering)
        logits = head.logits(self.pick(states, wanted), self.own(head, tenancy, Rows.WANTED))
        return logits, states, *([counted.rows] if counted else []), *updated
