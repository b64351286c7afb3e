"""How a reply speculates. No setting changes its tokens."""

from dataclasses import dataclass
from numbers import Integral

from runtime.system.errors import IngotError

METHODS = ("auto", "off", "ngram", "eagle")
MEASURED = -1  # As `total_token`.
LARGEST = {"total_token": 256, "depth": 16, "top_k": 32}


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str = "auto"  # N-grams, together with the build's draft head if it has one.
    total_token: int = MEASURED  # In a tree, with its root.
    depth: int = 5  # A head's tree has up to one level more than this below its root.
    top_k: int = 10  # A node's children, and the nodes of a level that get any.

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise IngotError(f"There is no way to speculate called {self.method!r}. Give one of {', '.join(METHODS)}.")
        for name, most in LARGEST.items():
            value, least, is_size = getattr(self, name), int(name != "depth"), name == "total_token"
            if not (isinstance(value, Integral) and (least <= int(value) <= most or (is_size and value == MEASURED))):
                other = f", or {MEASURED} to choose by measurement" * is_size
                raise IngotError(f"{name} is {value!r}, but must be a whole number from {least} to {most}{other}.")

    @property
    def is_measured(self) -> bool:
        return self.total_token == MEASURED


OFF = Speculation(method="off")
