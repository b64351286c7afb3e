"""What each part of a model takes in memory. The builder measures it (`aot/build/footprint.py`), and plans use it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runtime.format.builds import FOOTPRINT, PLACEMENT_OPTIONS, REFRESH, flags, run_builder
from runtime.format.records import restore
from runtime.format.split import Layers
from runtime.system.child import Watcher


@dataclass(frozen=True)
class LayerBytes:
    weights: int  # But for its experts'.
    experts: int = 0
    token: int = 0  # In its KV cache.
    window: int | None = None  # How far it looks back.
    state: int = 0  # Of one text's recurrent state.


@dataclass(frozen=True)
class Footprint:
    layers: list[LayerBytes]
    embedding: int  # 0 if it is the head too.
    head: int
    context: int
    last_start: int  # As in `Layers`.
    draft: LayerBytes | None = None  # Of one that was asked for, as if it were a layer.
    is_rough: bool = False  # If so only the sum of its weights is known, and the layers are made up.

    @property
    def counts(self) -> Layers:
        return Layers(len(self.layers), sum(bool(each.experts) for each in self.layers), self.last_start)

    @property
    def weights(self) -> int:
        return self.embedding + self.head + sum(each.weights + each.experts for each in self.layers)


def measure(
    model: str,
    options: Mapping[str, Any],
    may_download: bool = True,
    refresh: bool = False,
    watch: Watcher | None = None,
    token: str | None = None,
) -> Footprint:
    """Ask the builder. Only a quantized checkpoint's weights must be read for that, and else it is estimated."""
    anywhere = {**options, **dict.fromkeys(PLACEMENT_OPTIONS)}
    arguments = [f"--model={model}", *flags(anywhere), f"{FOOTPRINT}={'exact' if may_download else 'estimated'}"]
    output = run_builder("aot.export", arguments + [REFRESH] * refresh, f"export of {model}", watch, token)
    return restore(Footprint, json.loads(output.splitlines()[-1]))
