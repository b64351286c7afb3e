"""The compiled model: a stateless step that runs a `ModelSpec` on the custom ops of `aot/ops/`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto

import torch
from torch import Tensor, nn

from aot.kernels.heads import Heads
from aot.model.experts import new_linear
from aot.model.forward import run_layer
from aot.model.linears import Deltas, Linear, RMSNorm, SparsityStats, Storage, Table
from aot.ops import inputs, routing, tenants
from aot.ops.attention import attention
from aot.quant.formats import F32, FORMATS
from runtime.format.layout import ROUTER
from runtime.format.manifest import table_format, usual_format
from runtime.format.spec import ModelSpec
from runtime.format.stages import AttentionStage, LinearStage, MoeStage

Plan = Mapping[str, Storage]  # By the names of the matrices that are not stored in the build's usual format.
USUAL: Plan = {}


class Rows(IntEnum):
    """Which tokens an op runs on: all, those that need a hidden state, or those that need logits.

    Each is a subset of the one before.
    """

    ALL = 0
    STATES = auto()
    LOGITS = auto()


class Layer(nn.Module):
    """Holds one layer's parameters. Its norms and Linears are added under the names that its stages give."""

    qk_norm: Tensor | None
    rules: Tensor | None  # The ratio and the magnitude under which experts are skipped.

    def __init__(self, qk_norm_width: int | None, skips: bool) -> None:
        super().__init__()
        self.register_buffer("qk_norm", torch.empty(2, qk_norm_width) if qk_norm_width else None)
        self.register_buffer("rules", torch.empty(2) if skips else None)


def norm_module(weight: str) -> str:
    """Return the name of the RMSNorm that holds one of the checkpoint's weights."""
    return weight.removeprefix("model.").removesuffix(".weight")


def rope_parameter(table: int) -> str:
    return f"rope_turns_{table}" if table else "rope_turns"


class Decoder(nn.Module):
    """The parameters that the model and a draft head share: an embedding, and layers that use a KV cache.

    `sparse` names the matrices that have thresholds, and if it `skips`, experts are pruned.
    """

    def __init__(
        self,
        spec: ModelSpec,
        quantization: str,
        precision: str,
        lowering: str,
        sparse: Collection[str] = (),
        plan: Plan = USUAL,
        skips: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.lowering = spec, lowering
        self.has_stats = bool(sparse) or skips
        self.cache_dtype = FORMATS[precision].dtype
        self.usual = Storage(usual_format(quantization, precision))
        self.usual_table = Storage(table_format(quantization, precision))
        self.embed_tokens = Table(spec, plan.get("embed_tokens", self.usual_table), lowering)
        attentions = [layer.attention for layer in spec.layers]
        self.layers = nn.ModuleList(Layer(each.head_dim if each.qk_norm else None, skips) for each in attentions)
        for norm in filter(None, (each.norm for each in spec.matrices.values())):
            self.set_submodule(norm_module(norm), RMSNorm(spec))
        for name, stages in spec.linears.items():
            # A router is tiny, and the least error in it can send a token to another expert.
            usual = Storage(F32.name) if name.endswith(ROUTER) else None
            storages = [usual or plan.get(each.name, self.usual) for each in stages]
            is_sparse = any(each.name in sparse for each in stages)
            self.set_submodule(name, new_linear(stages, storages, is_sparse, lowering))
        for table, inv_freq in enumerate(spec.rope_tables):
            self.register_buffer(rope_parameter(table), torch.empty(len(inv_freq), dtype=torch.int32))

    @contextmanager
    def lowered_by(self, lowering: str) -> Iterator[None]:
        """Give the ops another lowering for a while. It must read the same parameters."""
        usual, modules = self.lowering, [self, *self.linears.values()]
        for each in modules:
            vars(each)["lowering"] = lowering
        yield
        for each in modules:
            vars(each)["lowering"] = usual

    @property
    def linears(self) -> dict[str, Linear]:
        """The Linears that are called, by module name, in the order of their delta buffers."""
        return {name: each for name, each in self.named_modules() if isinstance(each, Linear)}

    @property
    def matrices(self) -> dict[str, Linear]:
        """A Linear for each matrix by name, so that each expert has its own."""
        return {name: each for module, linear in self.linears.items() for name, each in linear.matrices(module).items()}

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each parameter."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    @property
    def bits_per_weight(self) -> float:
        """The bits of all parameters, with scales, norms and padding, over the number of the matrices' weights."""
        return 8 * sum(self.sizes.values()) / sum(each.weight_count for each in self.matrices.values())


class CompiledStep:
    """The compiled primitives of the forward pass, with the arguments of one call. Activations are f32 and padded.

    `tenancy` is empty, or the tenants of each of `Rows` and then a delta buffer for each Linear.
    """

    def __init__(
        self,
        model: Decoder,
        metadata: Tensor,
        read_slots: Tensor,
        state_rows: Tensor,
        caches: Sequence[Tensor],
        tenancy: Sequence[Tensor] = (),
        stats: SparsityStats | None = None,
    ) -> None:
        self._model, self._lowering, self._linears = model, model.lowering, model.linears
        self._metadata, self._read_slots, self._state_rows = metadata, read_slots, state_rows
        self._tenants = tenancy[: len(Rows)]
        self._delta_buffers = dict(zip(self._linears, tenancy[len(Rows) :], strict=bool(tenancy)))
        self._rows = Rows.ALL
        self._rotations = dict[tuple[float, ...], Tensor]()
        self.caches, self.stats = list(caches), stats

    def deltas(self, module: str, rows: Rows | None = None) -> Deltas:
        """Return a Linear's tenant arguments, for `rows` or else for the tokens that are still in the stream."""
        if not self._tenants:
            return ()
        return self._tenants[self._rows if rows is None else rows], self._delta_buffers[module]

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`. The entry point for one token has nothing to choose."""
        is_one = all(isinstance(size, int) and size == 1 for size in (x.shape[0], rows.shape[0]))
        return x if is_one else inputs.gather_rows(x, rows, self._lowering)

    def embed(self) -> Tensor:
        x = self._model.embed_tokens.embed(self._metadata, self.deltas("embed_tokens"))
        return x if self._model.spec.embedding_scale == 1 else x * self._model.spec.embedding_scale

    def decode(self, x: Tensor) -> Tensor:
        """Run every layer, updating `caches`, and return the last one's output for the state rows."""
        for table, inv_freq in enumerate(self._model.spec.rope_tables):
            turns = getattr(self._model, rope_parameter(table))
            self._rotations[inv_freq] = inputs.rotations(self._metadata, turns, self._lowering)
        for stages in self._model.spec.stages:
            x = run_layer(stages, self, x)
        return x

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        linear = self._linears[stage.module]
        return linear(x, self.deltas(stage.module), norm=self._norm(stage), residual=residual, stats=self.stats)

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        spec, qk_norm = stage.spec, self._layer(stage).qk_norm
        if self._tenants and qk_norm is not None:
            qk_norm = tenants.tenant_qk_norm(qk_norm, *self.deltas(stage.qkv.module), self._lowering)
        epsilon = self._model.spec.rms_norm_eps if spec.qk_norm else 0.0
        heads = Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, epsilon, scale=spec.scale)
        rotations, cache = self._rotations[spec.inv_freq], self.caches[stage.layer]
        self.caches[stage.layer], y = attention(
            qkv, rotations, self._metadata, qk_norm, cache, self._read_slots, heads, self._lowering
        )
        if stage.layer == len(self.caches) - 1:  # The cache is complete, so only the state rows matter now.
            self._rows = Rows.STATES
            residual, y = self.gather_rows(residual, self._state_rows), self.gather_rows(y, self._state_rows)
            if self.stats:
                self.stats.rows = self.gather_rows(self.stats.rows, self._state_rows)
        return y, residual

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Give each token a row for each expert that it chooses, and run the experts on the rows sorted by expert."""
        count, lowering, stats = stage.spec.num_experts, self._lowering, self.stats
        norm, deltas = self._norm(stage.router), self.deltas(stage.router.module)
        assert norm
        normed = norm(residual, deltas, lowering)
        rules = self._layer(stage).rules
        skipping = (normed, rules, stats.rows) if stats and rules is not None else (None, None, None)
        logits = self._linears[stage.router.module](normed, deltas)
        choices, weights = routing.select_experts(logits, *skipping, count, stage.spec.top_k, lowering)
        routes = routing.Routes(*routing.sort_by_expert(choices, count, lowering))
        owners = routing.delta_indices(deltas[0], routes.sources, routes.experts, count, lowering) if deltas else None
        y = inputs.gather_rows(normed, routes.sources, lowering)
        routed_stats = stats and SparsityStats(inputs.gather_rows(stats.rows, routes.sources, lowering))
        for module in (each.module for each in stage.experts[0]):
            routed_deltas = (owners, self._delta_buffers[module]) if deltas else ()
            y = self._linears[module](y, routed_deltas, stats=routed_stats, routes=routes)
        if stats and routed_stats:
            stats.rows = routing.merge_stats(stats.rows, routed_stats.rows, routes.places, choices, count, lowering)
        return routing.combine(residual, y, routes.places, weights, lowering)

    def _layer(self, stage: AttentionStage | MoeStage) -> Layer:
        layer = self._model.layers[stage.layer]
        assert isinstance(layer, Layer)
        return layer

    def _norm(self, stage: LinearStage) -> nn.Module | None:
        return self._model.get_submodule(norm_module(stage.norm)) if stage.norm else None


class Model(Decoder):
    """A causal LM: a `Decoder` with a final norm and an LM head."""

    def __init__(
        self,
        spec: ModelSpec,
        quantization: str,
        precision: str,
        lowering: str,
        sparse: Collection[str] = (),
        plan: Plan = USUAL,
        skips: bool = False,
    ) -> None:
        super().__init__(spec, quantization, precision, lowering, sparse, plan, skips)
        self.norm = RMSNorm(spec)
        head = plan.get("lm_head", self.usual_table)
        self.lm_head = None if spec.tie_word_embeddings else Table(spec, head, lowering)

    def forward(
        self,
        metadata: Tensor,
        read_slots: Tensor,
        state_rows: Tensor,
        logit_rows: Tensor,
        caches: list[Tensor],
        tenancy: Sequence[Tensor] = (),
        stats: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Return the logits, the hidden states after the final norm, any sparsity stats, and the updated caches.

        The hidden states and stats are of the `state_rows` of `metadata`, and the logits of the `logit_rows` of
        those. `stats` is empty unless the model prunes inputs or experts.
        """
        counted = SparsityStats(*stats) if stats else None
        step = CompiledStep(self, metadata, read_slots, state_rows, caches, tenancy, counted)
        head, name = (self.lm_head, "lm_head") if self.lm_head else (self.embed_tokens, "embed_tokens")
        hidden_states = self.norm(step.decode(step.embed()), step.deltas(name), self.lowering)
        logits = head.logits(step.gather_rows(hidden_states, logit_rows), step.deltas(name, Rows.LOGITS))
        return logits, hidden_states, *([counted.rows] if counted else []), *step.caches
