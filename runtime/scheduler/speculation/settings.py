"""The settings of speculative decoding. None of them changes a reply's tokens."""

from dataclasses import dataclass
from numbers import Integral

from runtime.system.errors import IngotError

METHODS = ("auto", "off", "ngram", "eagle")
ADAPTIVE = -1  # As `total_token`: size each tree by the measured latencies and acceptance rates.
_RANGES = {"total_token": (1, 256), "depth": (0, 16), "top_k": (1, 32)}


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str = "auto"  # N-grams, together with the build's draft if it has one.
    total_token: int = ADAPTIVE  # The size of a draft tree, with its root.
    depth: int = 5  # A draft's tree has up to one level more than this below its root.
    top_k: int = 10  # How many children a node gets, and how many nodes of a level are expanded.

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise IngotError(f"There is no way to speculate called {self.method!r}. Give one of {', '.join(METHODS)}.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            or_adaptive = f", or {ADAPTIVE} to choose by measurement" if name == "total_token" else ""
            if not (isinstance(value, Integral) and (low <= int(value) <= high or (or_adaptive and value == ADAPTIVE))):
                raise IngotError(f"{name} is {value!r}, but must be a whole number from {low} to {high}{or_adaptive}.")

    @property
    def is_adaptive(self) -> bool:
        return self.total_token == ADAPTIVE


OFF = Speculation(method="off")
