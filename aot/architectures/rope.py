"""RoPE's settings in a `config.json`, and the frequencies that they give."""

import math
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from runtime.format.stages import Rotary
from runtime.system.validation import StrictModel, WholeNumber

_FASTEST = 1e6  # Radians per position.
_STILL = 1e29  # A GGUF file divides by more than this for a pair that does not turn.


def count_to(most: int) -> Any:
    return Field(ge=1, le=most, description=f"a whole number from 1 to {most}")


Count = Annotated[WholeNumber, count_to(2**31 - 1)]
Real = Annotated[float, Field(ge=1e-30, le=1e30, description="a number from 1e-30 to 1e30")]
Factor = Annotated[float, Field(ge=1e-6, le=1e6, description="a number from 1e-6 to 1e6")]
Small = Annotated[float, Field(ge=0, le=1e3, description="a number from 0 to 1000")]
Share = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]


class Rope(StrictModel):
    """`rope_parameters`, which older configs call `rope_scaling`."""

    model_config = ConfigDict(extra="ignore")

    rope_type: str | None = None
    type: str | None = None  # Its older name.
    rope_theta: Real | None = None
    factor: Real | None = None
    low_freq_factor: Real | None = None
    high_freq_factor: Real | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Share | None = None
    attention_factor: Factor | None = None
    beta_fast: Real | None = None  # These five are YaRN's.
    beta_slow: Real | None = None
    truncate: bool = True
    mscale: Small | None = None
    mscale_all_dim: Small | None = None
    short_factor: list[Real] | None = None  # These two are LongRoPE's.
    long_factor: list[Real] | None = None
    # From a GGUF file, which has a rule worked out for each frequency.
    divisors: list[Annotated[float, Field(ge=1e-30, description="a positive number")]] | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def rotary(self, head_dim: int, context: int) -> Rotary:
        """Return the table for heads of this width, in a model whose longest text has `context` tokens."""
        width = int(head_dim * (self.partial_rotary_factor or 1))
        if width < 2 or (width % 2 and self.kind != "proportional"):
            raise ValueError(f"partial_rotary_factor leaves {width} of a head's numbers. It must be an even count.")
        spread = head_dim if self.kind == "proportional" else width
        plain = [self._needed("rope_theta") ** (-i / spread) for i in range(0, spread, 2)]
        table = self._scaled(plain, width, context)
        if max(table.inv_freq + table.long_inv_freq) > _FASTEST:
            raise ValueError("rope_theta or RoPE's scaling factor is nearly 0. Correct it.")
        return table

    def _scaled(self, plain: list[float], width: int, context: int) -> Rotary:
        long, factor = list[float](), 1.0
        match self.kind:
            case "default":
                scaled = plain
            case "linear":
                scaled = [each / self._needed("factor") for each in plain]
            case "llama3":
                scaled = [each * self._llama3_factor(each) for each in plain]
            case "divisors":
                scaled = self._divided(plain, "divisors")
            case "proportional":  # Gemma 4's, in which the slow pairs stand still.
                scaled = [each / (self.factor or 1) * (at < width // 2) for at, each in enumerate(plain)]
            case "yarn":
                scaled, factor = self._yarn(plain, self._stretch(context))
            case "longrope":
                scaled, long = self._divided(plain, "short_factor"), self._divided(plain, "long_factor")
                original = max(self._needed("original_max_position_embeddings"), 2)
                factor = self.attention_factor or math.sqrt(1 + math.log(max(self._stretch(context), 1), original))
            case kind:
                raise ValueError(
                    f"RoPE scaling of type {kind!r:.40} is not supported."
                    " Use a model with none, linear, llama3, yarn, longrope or proportional."
                )
        return Rotary(tuple(scaled), tuple(long), factor)

    def _stretch(self, context: int) -> float:
        return self.factor or context / self._needed("original_max_position_embeddings")

    def _divided(self, plain: list[float], name: str) -> list[float]:
        divisors = getattr(self, name) or []
        if len(divisors) != len(plain):
            raise ValueError(f"RoPE's {name} must list {len(plain)} numbers. Download the model again.")
        return [each / divisor if divisor < _STILL else 0.0 for each, divisor in zip(plain, divisors, strict=True)]

    def _yarn(self, plain: list[float], stretch: float) -> tuple[list[float], float]:
        """YaRN slows the pairs by degrees, from one that turns `beta_fast` times over the trained context on."""
        if (theta := self._needed("rope_theta")) <= 1:
            raise ValueError("YaRN needs a rope_theta above 1. Correct it.")
        most = self._needed("original_max_position_embeddings") / math.tau
        low, high = (len(plain) * math.log(most / each, theta) for each in (self.beta_fast or 32, self.beta_slow or 1))
        low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
        low, high = max(low, 0), min(high, 2 * len(plain) - 1)
        slowed = (min(max((at - low) / (high - low or 0.001), 0), 1) for at in range(len(plain)))

        def gain(mscale: float) -> float:
            return 1 + 0.1 * mscale * math.log(max(stretch, 1))

        usual = gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)
        scaled = [each * (1 - share + share / stretch) for each, share in zip(plain, slowed, strict=True)]
        return scaled, self.attention_factor or usual

    def _llama3_factor(self, frequency: float) -> float:
        """Llama 3 slows the waves that turn only a few times over the trained context, and leaves fast ones alone."""
        low, high = self._needed("low_freq_factor"), self._needed("high_freq_factor")
        if high <= low:
            raise ValueError("high_freq_factor must be larger than low_freq_factor.")
        turns = self._needed("original_max_position_embeddings") * frequency / math.tau
        kept = min(1, max(0, (turns - low) / (high - low)))
        return kept + (1 - kept) / self._needed("factor")

    def _needed(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise ValueError(f"RoPE scaling lacks its {name}. Set it to a positive number.")
        return value
