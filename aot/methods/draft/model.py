"""The step of each kind of draft, from the same layers and kernels as the model's.

Where a published Linear reads two vectors side by side, it is two Linears here, so that nothing is concatenated.
"""

from dataclasses import replace

from torch import Tensor

from aot.methods.draft.kinds import Draft, Kind
from aot.model.decoder import USUAL, Decoder, Plan
from aot.model.linears import Linear, RMSNorm, Table
from aot.model.step import CompiledStep, Values
from aot.ops.blocks import soft_cap
from runtime.format.layout import GROUP, round_up
from runtime.format.split import DRAFT_INPUT, LOGIT_ROWS, LOGITS, STATE_ROWS, STATES
from runtime.format.stages import LinearStage

FIRST_QKV = "layers.0.qkv_proj"


class _Step(CompiledStep):
    qkv_addend: Tensor | None = None  # For the first layer.
    is_normed = False  # Whether that layer's input norm has been applied already.

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if stage.module != FIRST_QKV:
            return super().linear(stage, x, residual)
        return super().linear(replace(stage, norm=None) if self.is_normed else stage, x, self.qkv_addend)


class DraftModel(Decoder):
    """A small model as a traceable module, and the base of the heads.

    Its LM head is pruned, and as narrow as its layers: it is much of a step, and its errors cannot change a reply.
    """

    def __init__(self, draft: Draft, quantization: str, precision: str, lowering: str, plan: Plan = USUAL) -> None:
        layers = {name: each for name, each in plan.items() if name != "embed_tokens"}
        super().__init__(replace(draft.spec, tie_word_embeddings=False), quantization, precision, lowering, plan=layers)
        self.layout, self.hidden = draft.layout, draft.spec.hidden_size
        self.state_widths = [] if draft.layout.kind == Kind.MODEL else [round_up(self.hidden, GROUP)]
        self.lm_head = Table(self.hidden, len(draft.vocabulary), plan.get("lm_head", self.usual), lowering)
        self._add_modules()

    def forward(self, values: Values) -> None:
        """Add to `values` the logits of their logit rows, and a head's states. Its inputs precede the tokens."""
        values[STATE_ROWS] = values[LOGIT_ROWS]
        states = (values[DRAFT_INPUT.format(at)] for at in range(len(self.state_widths)))
        values |= zip([LOGITS, STATES], self._run(_Step(self, values), *states), strict=False)

    def _add_modules(self) -> None:
        self.norm = RMSNorm(self.spec)

    def _run(self, step: _Step, *states: Tensor) -> list[Tensor]:
        return [self._logits(step.decode(step.embed()), self.norm)]

    def _logits(self, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
        logits = self.lm_head(x, (), norm)
        return soft_cap(logits, float(self.spec.logit_cap), self.lowering) if self.spec.logit_cap else logits

    def _linear(self, inputs: int, rows: int, bias: bool = False) -> Linear:
        return Linear(inputs, [rows], self.usual, self.lowering, bias)


class _Eagle(DraftModel):
    """It estimates the model's next hidden state, after the final norm."""

    def _add_modules(self) -> None:
        self.fc_token = self._linear(self.hidden, self.hidden, self.layout.has_bias)
        self.fc_state = self._linear(self.hidden, self.hidden)

    def _run(self, step: _Step, *states: Tensor) -> list[Tensor]:
        x = step.decode(self.fc_state(states[0], (), residual=self.fc_token(step.embed(), ())))
        return [self._logits(x), x]


class _Mtp(_Eagle):
    """As EAGLE, with a norm on each input and on the output."""

    def _add_modules(self) -> None:
        super()._add_modules()
        self.embed_tokens = Table(self.hidden, self.spec.vocab_size, self.usual, self.lowering)  # Half of int8's size.
        self.token_norm, self.state_norm, self.norm = (RMSNorm(self.spec) for _ in range(3))

    def _run(self, step: _Step, *states: Tensor) -> list[Tensor]:
        x = self.fc_state(states[0], (), self.state_norm, self.fc_token(step.embed(), (), self.token_norm))
        x = self.norm(step.decode(x), (), self.lowering)
        return [self._logits(x), x]


class _Eagle3(DraftModel):
    """Its residual stream starts from the model's tapped states, or its own last. Only Q, K and V read the token."""

    def _add_modules(self) -> None:
        width = self.layout.tapped_width
        self.state_widths.append(round_up(width, GROUP))
        self.fc_norm = RMSNorm(replace(self.spec, hidden_size=width)) if self.layout.norm_before_fc else None
        self.fc = self._linear(width, self.hidden)
        self.qkv_token = self._linear(self.hidden, sum(self.spec.matrices[FIRST_QKV].projections.values()))
        self.token_norm, self.norm = RMSNorm(self.spec), RMSNorm(self.spec)

    def _run(self, step: _Step, *states: Tensor) -> list[Tensor]:
        own, tapped = states
        x = self.fc(tapped, (), self.fc_norm, own)
        step.qkv_addend = self.qkv_token(step.embed(), (), self.token_norm)
        step.is_normed = self.layout.norm_before_residual
        if step.is_normed:
            x = self.get_submodule("layers.0.input_layernorm")(x, (), self.lowering)
        x = step.decode(x)
        return [self._logits(x, self.norm), x]


MODULES = {Kind.MODEL: DraftModel, Kind.EAGLE: _Eagle, Kind.MTP: _Mtp, Kind.EAGLE3: _Eagle3}
