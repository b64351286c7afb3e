"""The model in plain torch, for what needs gradients or activations: calibration, deltas and draft heads.

Nothing that a user is served comes from it. Weights stay as they are given, and are widened to f32 a matrix at a time.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from aot.model.forward import run_layer
from aot.ops.attention import rotate, split_gates
from aot.ops.delta_net import State, advance
from aot.ops.linear import activate
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD
from runtime.format.spec import ModelSpec
from runtime.format.stages import (
    Activation,
    Attention,
    AttentionStage,
    DeltaNetStage,
    LinearStage,
    MoeStage,
    NormStage,
    PerLayerInputStage,
)

Tensors = Mapping[str, Tensor]  # By the checkpoint's names.
Matmul = Callable[[str, Tensor], Tensor]  # From a projection's name and its input to `x @ W.T`.
PastKeyValues = dict[int, tuple[Tensor, Tensor]]  # By layer: `[batch, kv_heads, tokens, head_dim]`, or a `State`.


class ReferenceModel:
    """The torch primitives of the forward pass, on activations `[batch, tokens, width]`.

    `matmul` is a hook that stands in for every projection's product. With a `past`, each call continues the last.
    """

    def __init__(
        self, spec: ModelSpec, tensors: Tensors, matmul: Matmul | None = None, past: PastKeyValues | None = None
    ) -> None:
        self.spec, self.tensors, self._past = spec, tensors, past
        self.routed: Tensor | None = None  # While an expert runs, which of the flattened tokens it has.
        self._shared = PastKeyValues()  # Of the layers whose keys later ones read.
        self._matmul = matmul or (lambda name, x: x @ tensors[f"{name}.weight"].float().T)

    def replacing(self, tensors: dict[str, Tensor]) -> "ReferenceModel":
        """Return a plain model with some tensors replaced."""
        return ReferenceModel(self.spec, ChainMap(tensors, self.tensors))  # type: ignore[arg-type]

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return what the LM head reads."""
        return self.final_norm(self.decode(self.embed(tokens)))

    def embed(self, tokens: Tensor) -> Tensor:
        embedded = self.tensors[EMBEDDING][tokens].float() * self.spec.embedding_scale
        if self.spec.layer_tables:
            self._tokens, self._embedded = tokens, embedded
        return embedded

    def decode(self, x: Tensor) -> Tensor:
        for stages in self.spec.stages:
            x = run_layer(stages, self, x)
        return x

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(FINAL_NORM, x)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return capped(self.spec, hidden_states @ self.tensors[HEAD].float().T)

    def norm(self, weight: str | None, x: Tensor) -> Tensor:
        if weight is None:
            return x
        return functional.rms_norm(x, x.shape[-1:], self._vector(weight), self.spec.rms_norm_eps)

    def _vector(self, name: str) -> Tensor:
        return self.spec.effective(name, self.tensors[name].float())

    def add_norm(self, stage: NormStage, x: Tensor, addend: Tensor | None) -> Tensor:
        y = self.norm(stage.weight, x) if addend is None else addend + self.norm(stage.weight, x)
        return y * self._vector(stage.scale) if stage.scale else y

    def per_layer_input(self, stage: PerLayerInputStage, gate: Tensor) -> Tensor:
        looked_up = self.tensors[f"model.{stage.table}.weight"][self._tokens].float() * stage.width**0.5
        projected = self.project(stage.projection, self._embedded) * self.spec.hidden_size**-0.5
        return activate(Activation.GEGLU, gate, (looked_up + self.norm(stage.norm, projected)) * 0.5**0.5)

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.project(stage, self.norm(stage.norm, x))
        return y if residual is None else residual + y

    def project(self, stage: LinearStage, x: Tensor) -> Tensor:
        """Run a Linear on an input that has been through its norm."""

        def product(name: str) -> Tensor:
            y = self._matmul(name, x)
            return y + self.tensors[f"{name}.bias"] if stage.has_bias else y

        if stage.is_gated:
            return activate(stage.activation, *map(product, stage.projections))
        return torch.cat([product(name) for name in stage.projections], -1)

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        spec = stage.spec
        qkv, gates = split_gates(qkv, spec.num_heads, spec.head_dim) if spec.has_output_gate else (qkv, 1)
        parts = qkv.split([spec.num_heads * spec.head_dim, *[*stage.qkv.projections.values()][1:]], -1)
        queries, *others = (each.unflatten(-1, (-1, spec.head_dim)).transpose(1, 2) for each in parts)
        keys, values = self._keys_and_values(stage, others) if spec.kv_source is None else self._shared[spec.kv_source]
        positions = torch.arange(keys.shape[2])[-qkv.shape[1] :]
        queries = _rotated(spec, self.norm(next(iter(stage.qkv.head_norms), None), queries), positions)
        if spec.query_growth:
            queries = queries * (1 + spec.query_growth * (positions[:, None] // spec.original_context).log1p())
        distances = positions[:, None] - torch.arange(keys.shape[2])
        mask = (distances >= 0) & (distances < (spec.sliding_window or keys.shape[2]))
        if stage.sink_logits:  # A sink is a key of zeros with no value, whose score comes from the mask.
            keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            sinks = self._vector(stage.sink_logits)[:, None, None].expand(-1, len(mask), 1)
            mask = torch.cat([mask.float().log().expand(len(sinks), -1, -1), sinks], 2)
        y = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
        return y.transpose(1, 2).flatten(2) * gates, residual

    def delta_net(self, stage: DeltaNetStage, projected: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        past, vectors = (self._past or {}).get(stage.layer), [*map(self._vector, stage.vectors)]
        y, state = advance(stage.spec, projected, vectors, self.spec.rms_norm_eps, past and State(*past))
        if self._past is not None:
            self._past[stage.layer] = state
        return y, residual

    def _keys_and_values(self, stage: AttentionStage, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return those of every token so far."""
        spec, past = stage.spec, (self._past or {}).get(stage.layer)
        keys, values = self.norm([None, *stage.qkv.head_norms][-1], projected[0]), projected[-1]
        keys = _rotated(spec, keys, torch.arange(keys.shape[2]) + (past[0].shape[2] if past else 0))
        if spec.value_norm:
            values = functional.rms_norm(values, values.shape[-1:], eps=self.spec.rms_norm_eps)
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        if self._past is not None:
            self._past[stage.layer] = keys, values
        if any(each.kv_source == stage.layer for each in self.spec.attentions.values()):
            self._shared[stage.layer] = keys, values
        return keys, values

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        y = self.experts(stage, residual.flatten(0, -2)).view_as(residual)
        if stage.shared:
            x = self.experts_input(stage, residual)
            y = y + self.shared_weight(stage, x) * reduce(lambda x, linear: self.project(linear, x), stage.shared, x)
        return residual + y if stage.adds_residual else y

    def shared_weight(self, stage: MoeStage, x: Tensor) -> Tensor:
        """Return each token's factor on the shared expert, given the experts' input."""
        return self.project(stage.router, x)[..., -1:].sigmoid()

    def experts_input(self, stage: MoeStage, residual: Tensor) -> Tensor:
        return self.norm(stage.norm or stage.router.norm, residual)

    def experts(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Return the weighted sum of each token's chosen experts. `residual` is `[tokens, hidden]`."""
        x, y = self.experts_input(stage, residual), torch.zeros_like(residual)
        for expert, (tokens, weights) in self.tokens_by_expert(stage, *self.route(stage, residual)).items():
            self.routed = tokens
            y = y.index_add(0, tokens, self.expert(stage, expert, x[tokens]) * weights)
        self.routed = None
        return y

    def route(self, stage: MoeStage, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the router's probabilities for each token's top experts, the highest first, and those experts."""
        logits = self.project(stage.router, self.norm(stage.router.norm, residual))
        return logits[:, : stage.spec.num_experts].softmax(-1).topk(stage.spec.top_k)

    def tokens_by_expert(self, stage: MoeStage, weights: Tensor, choices: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """Return, for each expert that `route` chose, its tokens and their routing weights, `[tokens, 1]`."""
        weights = weights / weights.sum(1, keepdim=True) if stage.spec.normalizes else weights
        weights = weights * self._vector(stage.expert_scales)[choices] if stage.expert_scales else weights
        places = {expert: torch.where(choices == expert) for expert in choices.unique().tolist()}
        return {expert: (tokens, weights[tokens, ranks, None]) for expert, (tokens, ranks) in places.items()}

    def expert(self, stage: MoeStage, expert: int, x: Tensor) -> Tensor:
        for linear in stage.experts[expert]:
            x = self.project(linear, x)
        return x


def capped(spec: ModelSpec, logits: Tensor) -> Tensor:
    return (logits / spec.logit_cap).tanh() * spec.logit_cap if spec.logit_cap else logits


def _rotated(spec: Attention, x: Tensor, positions: Tensor) -> Tensor:
    is_long = spec.long_inv_freq and positions[-1] >= spec.original_context
    angles = positions[:, None] * torch.tensor(spec.long_inv_freq if is_long else spec.inv_freq)
    return rotate(x, angles.cos() * spec.attention_factor, angles.sin() * spec.attention_factor)
