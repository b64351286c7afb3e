"""An EAGLE head in plain torch, for training: its initialization, its loss and its acceptance rate."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from aot.calibration.generation import RecordedPassage
from aot.model.reference import ReferenceModel
from runtime.format.layer import LayerSpec
from runtime.format.layout import GROUP, round_up
from runtime.format.spec import ModelSpec
from runtime.format.stages import Attention, Mlp
from runtime.scheduler.kv_cache import common_prefix_length

ROPE_THETA = 10000.0
_STATE_WEIGHT = 3.0
_MLP_RATE, _OTHER_RATE = 1e-3, 2e-4  # Learning rates at a width of 1,024. The MLP's input is normalized.
_NOISE = 0.2  # On the states that it reads, in their standard deviations.
_RIDGE, _RIDGE_TOKENS = 0.05, 60_000
_COMMON, _SAMPLED = 1536, 768  # Tokens that a step scores, beside those of its text.
_PUBLISHED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps", "tie_word_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)


class TrainableHead:
    """A head that is being trained. Its `fc` reads standardized inputs, which `published` folds into the weights."""

    _mean: Tensor
    _std: Tensor

    def __init__(
        self,
        target: ModelSpec,
        embedding: Tensor,
        head: Tensor,
        passages: Sequence[RecordedPassage],
        device: torch.device,
    ) -> None:
        """It is initialized on the CPU, where its random numbers come from too, and learns on `device`."""
        self._embedding, self._device = embedding, device
        self._generator = torch.Generator().manual_seed(0)
        self.spec = _head_spec(target)
        # The start that all passages share, such as a system prompt, is read but not learnt.
        first = passages[0].tokens.tolist()
        self._start = min(common_prefix_length(first, each.tokens[:-3].tolist()) for each in passages) or 1
        counts = np.bincount(np.concatenate([each.tokens for each in passages]), minlength=target.vocab_size)
        self.by_frequency = torch.from_numpy(np.argsort(-counts, kind="stable"))
        self.weights = {name: each.to(device) for name, each in (self._fit_fc(passages) | self._fresh_layer()).items()}
        self._embedding, self._head, self._mean, self._std = (
            x.to(device) for x in (embedding, head, self._mean, self._std)
        )
        self._model = ReferenceModel(self.spec, {name: each.requires_grad_() for name, each in self.weights.items()})

    def param_groups(self) -> list[dict[str, Any]]:
        """Return an optimizer's group for each weight, with its peak learning rate."""
        scale = min(1024 / self.spec.hidden_size, 8)
        return [
            {"params": [each], "peak": scale * (_MLP_RATE if "mlp" in name or "norm" in name else _OTHER_RATE)}
            for name, each in self.weights.items()
        ]

    def loss(self, passages: Sequence[RecordedPassage]) -> Tensor:
        """Return EAGLE's loss, with more weight on the tokens. Passages are cut to the shortest.

        The whole vocabulary would be most of the work, and two distributions agree if they do on every sample of it.
        """
        length = min(len(each.tokens) for each in passages)
        tokens = torch.from_numpy(np.stack([each.tokens[:length] for each in passages])).long()
        states = torch.from_numpy(np.stack([each.states[:length] for each in passages])).to(self._device).float()
        noise = torch.randn(states[:, 1:].shape, generator=self._generator).to(self._device) * (
            _NOISE * self._std.chunk(2)[1]
        )
        true = states[:, self._start :].flatten(0, 1)
        others = self.by_frequency[: 16 * _SAMPLED]
        sampled = others[torch.randint(len(others), (_SAMPLED,), generator=self._generator)]
        head = self._head[torch.cat([self.by_frequency[:_COMMON], sampled, tokens.flatten()]).unique()].float()
        with _fastest_products(self._device):
            estimates = self._estimate(tokens[:, 1:], states[:, :-1] + noise)[:, self._start - 1 :].flatten(0, 1)
            wrong_tokens = functional.cross_entropy(estimates @ head.T, (true @ head.T).float().softmax(-1))
        return wrong_tokens + _STATE_WEIGHT * functional.smooth_l1_loss(estimates, true)

    @torch.no_grad()
    def acceptance(self, passages: Sequence[RecordedPassage], vocabulary: list[int]) -> tuple[float, float, int]:
        """Return how often the draft token is the model's top one, from the model's state and from its own estimate.

        The third value is how many tokens that counts: those of the replies, where the model wrote any.
        """
        head = self._head.float()
        token_ids = torch.tensor(vocabulary, device=self._device)
        draft_head = head[token_ids]
        hits, total = np.zeros(2), 0
        for passage in passages:
            tokens, states = torch.from_numpy(passage.tokens).long(), torch.from_numpy(passage.states).float()
            states = states.to(self._device)
            first = self._estimate(tokens[None, 1:], states[None, :-1])
            second = self._estimate(tokens[None, 2:], first[:, :-1])
            wanted = (states[max(passage.reply_start, self._start, 2) :] @ head.T).argmax(1)
            for level, (estimates,) in enumerate((first, second)):
                drafts = token_ids[(estimates[len(estimates) - len(wanted) :] @ draft_head.T).argmax(1)]
                hits[level] += int((drafts == wanted).sum())
            total += len(wanted)
        return hits[0] / max(total, 1), hits[1] / max(total, 1), total

    def published(self, context: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the head's config.json and tensors, in EAGLE's published format."""
        tensors = {name.removeprefix("model."): each.detach() for name, each in self.weights.items()}
        tensors["fc.weight"] = tensors["fc.weight"] / self._std
        tensors["fc.bias"] = tensors["fc.bias"] - tensors["fc.weight"] @ self._mean
        config = {name: value for name, value in self.spec.to_config().items() if name in _PUBLISHED_FIELDS}
        config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "bias": True}
        config |= {"rope_theta": ROPE_THETA, "max_position_embeddings": context, "torch_dtype": "float16"}
        tensors["embed_tokens.weight"] = self._embedding
        return config, {name: each.half().cpu() for name, each in tensors.items()}

    def _estimate(self, tokens: Tensor, states: Tensor) -> Tensor:
        inputs = (self._joined(tokens, states) - self._mean) / self._std
        x = functional.linear(inputs, self.weights["fc.weight"], self.weights["fc.bias"])
        with self._device:
            return self._model.decode(x.float())

    def _joined(self, tokens: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self._embedding[tokens].float(), states.float()], -1)

    def _fit_fc(self, passages: Sequence[RecordedPassage]) -> dict[str, Tensor]:
        """Fit `fc` by ridge regression. States vary 10,000 times more in some directions, which slows Adam."""
        hidden = self.spec.hidden_size
        gram, sums, count = torch.zeros(2 * hidden, 3 * hidden), torch.zeros(3 * hidden), 0
        for passage in passages:
            tokens, states = torch.from_numpy(passage.tokens).long(), torch.from_numpy(passage.states).float()
            rows = torch.cat([self._joined(tokens[1:], states[:-1]), states[1:]], 1)[self._start - 1 :]
            gram.addmm_(rows[:, : 2 * hidden].T, rows)
            sums += rows.sum(0)
            count += len(rows)
            if count >= _RIDGE_TOKENS:
                break
        self._mean, bias = (sums / count).split(2 * hidden)
        inputs, crossed = (gram / count - torch.outer(self._mean, sums / count)).split(2 * hidden, 1)
        spreads = inputs.diagonal().clamp(min=1e-12).sqrt().view(2, hidden)
        self._std = spreads.maximum(spreads.mean(1, keepdim=True) / 4).flatten()  # Some hardly vary.
        correlations = inputs / torch.outer(self._std, self._std) + _RIDGE * torch.eye(2 * hidden)
        weight = torch.linalg.solve(correlations, crossed / self._std[:, None]).T
        return {"fc.weight": weight.contiguous(), "fc.bias": bias.clone()}

    def _fresh_layer(self) -> dict[str, Tensor]:
        """Return a layer's initial weights, with which it adds nothing to the residual."""
        hidden = self.spec.hidden_size
        weights = {"model.layers.0.post_attention_layernorm.weight": torch.ones(hidden)}
        for name, shape in self.spec.projection_shapes.items():
            spread = 0 if name.endswith(("o_proj", "down_proj")) else (0.6 if "mlp" in name else 0.3) / hidden**0.5
            weights[f"{name}.weight"] = torch.randn(shape, generator=self._generator) * spread
        return weights


def learning_device() -> torch.device:
    """Return torch's GPU, if it has one."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _fastest_products(device: torch.device) -> AbstractContextManager[object]:
    """Multiply in bfloat16 where the hardware does, which is several times faster."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16) if has_bfloat16 else nullcontext()


def _head_spec(target: ModelSpec) -> ModelSpec:
    """Return one Llama layer, with heads as EAGLE's loader expects them. A narrow MLP learns faster in a few hours."""
    heads, hidden = target.first_attention, target.hidden_size
    width, rest = divmod(hidden, heads.num_heads)
    if rest or width % 2:
        width = heads.head_dim
    inv_freq = tuple(ROPE_THETA ** (-i / width) for i in range(0, width, 2))
    attention = Attention(heads.num_heads, heads.num_kv_heads, width, inv_freq)
    layer = LayerSpec(attention, Mlp(round_up(hidden * 2, GROUP)), has_input_norm=False)
    return ModelSpec((layer,), target.vocab_size, hidden, target.rms_norm_eps, False, target.max_position_embeddings)
