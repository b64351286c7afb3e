"""Sparsity targets: a way to find the mode, and a sparsity, for each kind of projection."""

import re
from typing import NamedTuple

from runtime.format.sparsity import KINDS
from runtime.system.errors import IngotError

METHODS = ("zero", "median", "kde")
DEFAULT_TARGETS = "up,zero,0.35,gate,zero,0.35,down,zero,0.55"
_LIMIT = 0.99  # On a sparsity.
_SEPARATOR = r"[\s,=:]+"
_TARGET = re.compile(
    rf"([a-z]+?)(?:_proj)?{_SEPARATOR}(?:([a-z]+){_SEPARATOR})?(\d*\.?\d+)(?:{_SEPARATOR}|$)", re.ASCII
)


class SparsityTarget(NamedTuple):
    method: str
    sparsity: float


Targets = dict[str, SparsityTarget]  # By kind.


def parse_targets(text: str) -> Targets:
    """Parse SCAP's triples of kind, method and sparsity. The method defaults to `zero`."""
    targets = Targets()
    rest = text.strip().lower()
    while rest or not targets:
        if not (found := _TARGET.match(rest)):
            raise IngotError(
                f"Cannot read --sparsity at {rest!r:.40}. Give kinds, methods and shares, as in {DEFAULT_TARGETS}."
            )
        kind, method, share = found[1], found[2] or "zero", float(found[3])
        rest = rest[found.end() :]
        for given, known, noun in [(kind, KINDS, "kind of projection"), (method, METHODS, "method")]:
            if given not in known:
                raise IngotError(f"In --sparsity, {given!r:.40} is no {noun}. Give one of {', '.join(known)}.")
        if kind in targets:
            raise IngotError(f"--sparsity names {kind} twice. Keep one.")
        if not 0 < share <= _LIMIT:
            raise IngotError(f"The sparsity of {kind} is {share:g}, but must be a share above 0, and {_LIMIT} at most.")
        targets[kind] = SparsityTarget(method, share)
    return targets


def scale_targets(targets: Targets, highest: float) -> Targets:
    factor = highest / max(each.sparsity for each in targets.values())
    return {kind: each._replace(sparsity=round(each.sparsity * factor, 4)) for kind, each in targets.items()}


def format_targets(targets: Targets) -> str:
    return ",".join(f"{kind},{each.method},{each.sparsity:g}" for kind, each in targets.items())
