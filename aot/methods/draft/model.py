"""An EAGLE head's step, from the same layers and kernels as the model's, and where its weights come from."""

import torch
from torch import Tensor

from aot.checkpoint.reader import ALL_ROWS, Checkpoint
from aot.methods.draft.head import HeadCheckpoint
from aot.model.decoder import Decoder
from aot.model.linears import Linear, Table
from aot.model.step import CompiledStep, StepInputs
from aot.progress import say
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError


class DraftModel(Decoder):
    """A head as a traceable module. The published `fc` is two Linears here, so that nothing is concatenated.

    Its output head is in the layers' format: it is most of a step, and its errors cannot change a reply.
    """

    def __init__(self, head: HeadCheckpoint, quantization: str, precision: str, lowering: str) -> None:
        super().__init__(head.spec, quantization, precision, lowering)
        hidden = head.spec.hidden_size
        self.fc_token = Linear(hidden, [hidden], self.usual, lowering, bias=head.has_bias)
        self.fc_state = Linear(hidden, [hidden], self.usual, lowering)
        self.lm_head = Table(hidden, len(head.vocabulary), self.usual, lowering)

    def forward(
        self, metadata: Tensor, read_slots: Tensor, logit_rows: Tensor, caches: list[Tensor], states: Tensor
    ) -> tuple[Tensor, ...]:
        """Return logits and estimated states for `logit_rows`, then the caches. `states` precede the tokens."""
        step = CompiledStep(self, StepInputs(metadata, read_slots, logit_rows), caches)
        x = step.decode(self.fc_state(states, (), residual=self.fc_token(step.embed(), ())))
        return self.lm_head.logits(x, ()), x, *step.caches


class DraftCheckpoint(Checkpoint):
    """A head's tensors under a model's names. The embedding and the output head are the target's."""

    has_own_tables = False

    def __init__(self, head: HeadCheckpoint, target: Checkpoint, spec: ModelSpec) -> None:
        super().__init__(head.source.weight_files())
        self._head, self._target, self._spec = head, target, spec
        name = head.source.name
        if "fc.weight" not in self or any(each.startswith("midlayer.") for each in self):
            raise IngotError(f"{name} is not a head for EAGLE-1 or EAGLE-2. `ingot draft train` makes one.")
        if ("fc.bias" in self) != head.has_bias:
            needed = "false" if head.has_bias else "true"
            raise IngotError(f"config.json of {name} is wrong about fc.bias. Set bias to {needed}.")
        if "embed_tokens.weight" in self:
            own = self.read("embed_tokens.weight", spec.vocab_size, spec.hidden_size)
            stride = 1 + len(own) // 256
            ours, theirs = (each[::stride].float().flatten() for each in (own, target.table(EMBEDDING, spec)))
            if not torch.cosine_similarity(ours, theirs, dim=0) > 0.999:
                say(f"warning: {name} holds another model's embedding. Replies stay the same, but may gain no speed.")

    def read(self, name: str, *shape: int, rows: slice = ALL_ROWS) -> Tensor:
        return super().read(name.removeprefix("model."), *shape, rows=rows)

    def read_top_level(self, name: str, spec: ModelSpec) -> Tensor:
        hidden = spec.hidden_size
        if name == "fc_token.bias":
            return self.read("fc.bias", hidden)
        if name.startswith("fc_"):
            return self.read("fc.weight", hidden, 2 * hidden).split(hidden, 1)[name == "fc_state.weight"]
        table = self._target.read_top_level(name, self._spec)
        return table[self._head.vocabulary] if name == HEAD else table
