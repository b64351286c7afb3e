"""RoPE's settings in a `config.json`, and the frequencies that they give."""

import math
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from runtime.system.validation import StrictModel, WholeNumber

_FASTEST = 1e6  # Radians per position.


def count_to(most: int) -> Any:
    return Field(ge=1, le=most, description=f"a whole number from 1 to {most}")


Count = Annotated[WholeNumber, count_to(2**31 - 1)]
Real = Annotated[float, Field(ge=1e-30, le=1e30, description="a number from 1e-30 to 1e30")]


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
    divisors: list[Real] | None = None  # From a GGUF file, which has Llama 3's rule worked out for each frequency.

    def inv_freq(self, theta: float, head_dim: int) -> tuple[float, ...]:
        """Return the radians per position of each pair of a head's numbers. `theta` applies if there is none here."""
        plain = [(self.rope_theta or theta) ** (-i / head_dim) for i in range(0, head_dim, 2)]
        scaled = self._scaled(plain)
        if max(scaled) > _FASTEST:
            raise ValueError("rope_theta or RoPE's scaling factor is nearly 0. Correct it.")
        return tuple(scaled)

    def _scaled(self, plain: list[float]) -> list[float]:
        match self.rope_type or self.type or "default":
            case "default":
                return plain
            case "linear":
                return [each / self._needed("factor") for each in plain]
            case "llama3":
                return [each * self._llama3_factor(each) for each in plain]
            case "divisors":
                if not self.divisors or len(self.divisors) != len(plain):
                    raise ValueError(f"RoPE needs {len(plain)} divisors. Download the model again.")
                return [each / divisor for each, divisor in zip(plain, self.divisors, strict=True)]
            case kind:
                raise ValueError(
                    f"RoPE scaling of type {kind!r:.40} is not supported. Use a model with none, linear or llama3."
                )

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
