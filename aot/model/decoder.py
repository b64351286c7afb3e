"""The compiled model's parameters, as modules. `step.py` runs them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from aot.model.experts import new_linear
from aot.model.linears import Linear, RMSNorm, Storage, Table
from aot.model.step import CompiledStep, Part, Piece, Values, norm_module, rope_parameter, vector_parameter
from aot.quant.formats import F32
from runtime.format.layout import GROUP, ROUTER, round_up
from runtime.format.manifest import table_format, usual_format
from runtime.format.spec import ModelSpec

Plan = Mapping[str, Storage]  # By the names of the matrices that are not stored in the build's usual format.
USUAL: Plan = {}


class Layer(nn.Module):
    """Holds one layer's parameters. Its norms, Linears and vectors are added under the names that its stages give."""

    def __init__(self, spec: ModelSpec, index: int, skips: bool) -> None:
        super().__init__()
        head_norms = (
            sum(spec.matrices[f"layers.{index}.qkv_proj"].head_norms.values()) if index in spec.attentions else 0
        )
        self.register_buffer("qk_norm", torch.empty(1, head_norms) if head_norms else None)
        self.register_buffer("smoothing", None)  # For an int8 cache.
        # The ratio and the magnitude under which experts are skipped.
        self.register_buffer("rules", torch.empty(2) if skips and index in spec.moe_layers else None)
        for name, size in spec.layer_vectors.get(index, {}).items():
            self.register_buffer(vector_parameter(name), torch.empty(1, round_up(size, GROUP)))


class Decoder(nn.Module):
    """The parameters that the model and a draft share: an embedding, and layers that use a KV cache.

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
        self.cache_type = precision
        self.taps: Sequence[int] = ()  # The layers whose inputs the step returns too, for an EAGLE-3 head.
        self.usual = Storage(usual_format(quantization, precision))
        self.usual_table = Storage(table_format(quantization, precision))
        self.embed_tokens = self._table("embed_tokens", spec.hidden_size, plan)
        self.layers = nn.ModuleList(Layer(spec, index, skips) for index in range(len(spec.layers)))
        for norm in filter(None, (each.norm for each in spec.matrices.values())):
            self.set_submodule(norm_module(norm), RMSNorm(spec))
        for name, stages in spec.linears.items():
            # A router is tiny, and the least error in it can send a token to another expert.
            usual = Storage(F32.name) if name.endswith(ROUTER) else None
            storages = [usual or plan.get(each.name, self.usual) for each in stages]
            is_sparse = any(each.name in sparse for each in stages)
            self.set_submodule(name, new_linear(stages, storages, is_sparse, lowering))
        for name, width in spec.layer_tables.items():
            self.set_submodule(name, self._table(name, width, plan))
        for table, (inv_freq, long_inv_freq, _) in enumerate(spec.rope_tables):
            turns = torch.empty(2 if long_inv_freq else 1, len(inv_freq), dtype=torch.int32)
            self.register_buffer(rope_parameter(table), turns)

    def _table(self, name: str, width: int, plan: Plan) -> Table:
        return Table(width, self.spec.vocab_size, plan.get(name, self.usual_table), self.lowering)

    def use_int8_cache(self) -> None:
        """Add the parameters that such a cache needs. They are no part of the weights, which serve any cache."""
        self.cache_type = "int8"
        for layer, each in self.spec.cached_layers.items():
            factors = torch.empty((each.num_heads + each.num_kv_heads) * each.head_dim, device="meta")
            self.layers[layer].register_buffer("smoothing", factors)

    @contextmanager
    def lowered_by(self, lowering: str) -> Iterator[None]:
        """Give the ops another lowering for a while. It must read the same parameters."""
        usual, modules = self.lowering, [self, *self.linears.values()]
        for each in modules:
            vars(each)["lowering"] = lowering
        yield
        for each in modules:
            vars(each)["lowering"] = usual

    @contextmanager
    def only(self, pieces: Sequence[Piece]) -> Iterator[None]:
        """Hide for a while the layers that these pieces do not read, if any are given. Torch goes through them all."""
        layers, read = self.layers, {each.layer for each in pieces}
        read |= {
            each.kv_source for at, each in self.spec.attentions.items() if at in read and each.kv_source is not None
        }
        if pieces:
            self.layers = nn.ModuleList(each if at in read else nn.Module() for at, each in enumerate(layers))
        yield
        self.layers = layers

    @property
    def linears(self) -> dict[str, Linear]:
        """The Linears that are called, by module name."""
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
        self.lm_head = None if spec.tie_word_embeddings else self._table("lm_head", spec.hidden_size, plan)

    def forward(self, values: Values, pieces: Sequence[Piece] = (), has_tenants: bool = False) -> None:
        """Run the step, or some of its pieces, on the arguments in `values`. The results are added to those."""
        layers = (Piece(Part.LAYER, each) for each in range(len(self.layers)))
        CompiledStep(self, values, has_tenants).run(pieces or [Piece(Part.EMBEDDING), *layers, Piece(Part.HEAD)])
