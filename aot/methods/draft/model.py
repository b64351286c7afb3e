"""An EAGLE head's step, from the same layers and kernels as the model's, and where its weights come from."""

from dataclasses import replace

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.checkpoint.reader import Checkpoint
from aot.methods.draft.head import Head
from aot.model.decoder import Decoder
from aot.model.linears import Linear, Table
from aot.progress import say
from runtime.format.layout import EMBEDDING, HEAD
from runtime.system.errors import IngotError


class DraftModel(Decoder):
    """The published `fc` is two Linears here, so that nothing is concatenated.

    Its output head is in the layers' format: it is most of a step, and its errors cannot change a reply.
    """

    def __init__(self, head: Head, quantization: str, precision: str, lowering: str) -> None:
        super().__init__(head.config, quantization, precision, lowering, has_first_norm=False)
        hidden = head.config.hidden_size
        self.fc_token = Linear(hidden, hidden, self.usual, lowering, bias=head.has_bias)
        self.fc_state = Linear(hidden, hidden, self.usual, lowering)
        self.lm_head = Table(replace(head.config, vocab_size=len(head.vocabulary)), self.usual, lowering)

    def forward(
        self, table: Tensor, read_slots: Tensor, wanted: Tensor, caches: list[Tensor], states: Tensor
    ) -> tuple[Tensor, ...]:
        """Gives logits and estimated states for the `wanted` rows, then the caches. `states` precede the tokens."""
        x = self.fc_state(states, (), addend=self.fc_token(self.embed_tokens.embed(table, ()), ()))
        x, updated = self.decode(x, table, read_slots, wanted, caches)
        return self.lm_head.logits(x, ()), x, *updated


class DraftCheckpoint(Checkpoint):
    """A head's tensors under a model's names. The embedding and the output head are the target's."""

    def __init__(self, head: Head, target: Checkpoint, config: ModelConfig) -> None:
        super().__init__(head.source.weight_files())
        self._head, self._target, self._config, name = head, target, config, head.source.name
        if "fc.weight" not in self or any(each.startswith("midlayer.") for each in self):
            raise IngotError(f"{name} is not a head for EAGLE-1 or EAGLE-2. `ingot draft train` makes one.")
        if ("fc.bias" in self) != head.has_bias:
            raise IngotError(
                f"config.json of {name} is wrong about fc.bias. Set bias to {str(not head.has_bias).lower()}."
            )
        if "embed_tokens.weight" in self:
            own = self.read("embed_tokens.weight", config.vocab_size, config.hidden_size)
            ours, theirs = (
                each[:: 1 + len(own) // 256].float().flatten() for each in (own, target.table(EMBEDDING, config))
            )
            if not torch.cosine_similarity(ours, theirs, dim=0) > 0.999:
                say(f"warning: {name} holds another model's embedding. Replies stay the same, but may gain no speed.")

    def read(self, name: str, *shape: int) -> Tensor:
        return super().read(name.removeprefix("model."), *shape)

    def outer(self, name: str, config: ModelConfig) -> Tensor:
        hidden = config.hidden_size
        if name == "fc_token.bias":
            return self.read("fc.bias", hidden)
        if name.startswith("fc_"):
            return self.read("fc.weight", hidden, 2 * hidden).split(hidden, 1)[name == "fc_state.weight"]
        table = self._target.outer(name, self._config)
        return table[self._head.vocabulary] if name == HEAD else table
