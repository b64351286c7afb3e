"""The model in plain torch, for what needs gradients or activations: calibration, deltas and draft heads.

Nothing that a user is served comes from it. Weights stay as they are given, and are widened to f32 a matrix at a time.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from aot.model.forward import run_layer
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD
from runtime.format.spec import ModelSpec
from runtime.format.stages import AttentionStage, LinearStage, MoeStage

Tensors = Mapping[str, Tensor]  # By the checkpoint's names.
Matmul = Callable[[str, Tensor], Tensor]  # From a projection's name and its input to `x @ W.T`.
PastKeyValues = dict[int, tuple[Tensor, Tensor]]  # By layer, `[batch, kv_heads, tokens, head_dim]`.


class ReferenceModel:
    """The torch primitives of the forward pass, on activations `[batch, tokens, width]`.

    `matmul` is a hook that stands in for every projection's product. With a `past`, each call continues the last.
    """

    def __init__(
        self, spec: ModelSpec, tensors: Tensors, matmul: Matmul | None = None, past: PastKeyValues | None = None
    ) -> None:
        self.spec, self.tensors, self._past = spec, tensors, past
        self.routed: Tensor | None = None  # While an expert runs, which of the flattened tokens it has.
        self._matmul = matmul or (lambda name, x: x @ tensors[f"{name}.weight"].float().T)

    def replacing(self, tensors: dict[str, Tensor]) -> "ReferenceModel":
        """Return a plain model with some tensors replaced."""
        return ReferenceModel(self.spec, ChainMap(tensors, self.tensors))  # type: ignore[arg-type]

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return what the LM head reads."""
        return self.final_norm(self.decode(self.embed(tokens)))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tensors[EMBEDDING][tokens].float() * self.spec.embedding_scale

    def decode(self, x: Tensor) -> Tensor:
        for stages in self.spec.stages:
            x = run_layer(stages, self, x)
        return x

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(FINAL_NORM, x) * self.spec.logit_scale

    def logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states @ self.tensors[HEAD].float().T

    def norm(self, weight: str | None, x: Tensor) -> Tensor:
        if weight is None:
            return x
        return functional.rms_norm(x, x.shape[-1:], self.tensors[weight].float(), self.spec.rms_norm_eps)

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.project(stage, self.norm(stage.norm, x))
        return y if residual is None else residual + y

    def project(self, stage: LinearStage, x: Tensor) -> Tensor:
        """Run a Linear on an input that has been through its norm."""

        def product(name: str) -> Tensor:
            y = self._matmul(name, x)
            return y + self.tensors[f"{name}.bias"] if stage.has_bias else y

        if stage.is_gated:
            gate, up = stage.projections
            return functional.silu(product(gate)) * product(up)
        return torch.cat([product(name) for name in stage.projections], -1)

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        spec, past = stage.spec, (self._past or {}).get(stage.layer)
        heads = qkv.unflatten(-1, (-1, spec.head_dim)).transpose(1, 2)
        queries, keys, values = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], 1)
        if spec.qk_norm:
            queries, keys = map(self.norm, stage.qkv.head_norms, (queries, keys))
        positions = torch.arange(qkv.shape[1]) + (past[0].shape[2] if past else 0)
        angles = positions[:, None] * torch.tensor(spec.inv_freq)
        queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        if self._past is not None:
            self._past[stage.layer] = keys, values
        distances = positions[:, None] - torch.arange(keys.shape[2])
        mask = (distances >= 0) & (distances < (spec.sliding_window or keys.shape[2]))
        y = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
        return y.transpose(1, 2).flatten(2), residual

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        normed = self.norm(stage.router.norm, residual)
        return residual + self.experts(stage, normed.flatten(0, -2)).view_as(residual)

    def experts(self, stage: MoeStage, x: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts. `x` is normed, `[tokens, hidden]`."""
        y = torch.zeros_like(x)
        for expert, (tokens, weights) in tokens_by_expert(*self.route(stage, x)).items():
            self.routed = tokens
            y = y.index_add(0, tokens, self.expert(stage, expert, x[tokens]) * weights)
        self.routed = None
        return y

    def route(self, stage: MoeStage, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the router's probabilities for each token's top experts, the highest first, and those experts."""
        return self.project(stage.router, x).softmax(-1).topk(stage.spec.top_k)

    def expert(self, stage: MoeStage, expert: int, x: Tensor) -> Tensor:
        for linear in stage.experts[expert]:
            x = self.project(linear, x)
        return x


def tokens_by_expert(probabilities: Tensor, choices: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """Return, for each expert that was chosen, its tokens and their routing weights, `[tokens, 1]`."""
    weights = probabilities / probabilities.sum(1, keepdim=True)
    places = {expert: torch.where(choices == expert) for expert in choices.unique().tolist()}
    return {expert: (tokens, weights[tokens, ranks, None]) for expert, (tokens, ranks) in places.items()}


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)
