"""Reads a DeltaNet's tensors as Qwen 3.5's checkpoints have them, from each layout that they come in.

Qwen3-Next joins projections, and interleaves them by key head. llama.cpp's files of Qwen 3.5 *tile* the value heads:
every key head's first comes before any second. They may join projections too, one after the other.
"""

from functools import cache

import torch
from torch import Tensor

from aot.checkpoint.reader import Checkpoint, Picked, View
from runtime.format.layout import DELTA_NET_BLOCK
from runtime.format.spec import ModelSpec
from runtime.format.stages import DeltaNet

_WIDEST = 2**20  # Channels. Only a damaged config has more, and its tensors are then refused.


def offer_usual_layout(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    for layer, net in spec.delta_nets.items():
        block = f"model.layers.{layer}.{DELTA_NET_BLOCK}"
        for name, whole, view in _views(net) if net.channels <= _WIDEST else ():
            if f"{block}.{whole}" in checkpoint:
                checkpoint.offer(f"{block}.{name}", f"{block}.{whole}", view)


def interleaved_rows(net: DeltaNet) -> dict[str, dict[str, Picked]]:
    """Return the rows of Qwen3-Next's joined projections that make each of the usual ones."""

    def parts(*widths: int) -> list[Tensor]:
        by_head = torch.arange(sum(widths)).view(net.key_heads, -1)
        return [each.flatten() for each in by_head.split([width // net.key_heads for width in widths], 1)]

    *qkv, z = parts(net.key_width, net.key_width, net.value_width, net.value_width)
    b, a = parts(net.value_heads, net.value_heads)
    return {"in_proj_qkvz": _picks(qkv=torch.cat(qkv), z=z), "in_proj_ba": _picks(b=b, a=a)}


def _picks(**parts: Tensor) -> dict[str, Picked]:
    return {f"in_proj_{name}": Picked(rows, sum(map(len, parts.values()))) for name, rows in parts.items()}


@cache
def _views(net: DeltaNet) -> list[tuple[str, str, View]]:
    """Return a tensor's name, another that it may be made from, and how. A later one may be made from an earlier."""
    heads = torch.arange(net.value_heads).view(-1, net.key_heads).T.flatten()
    values = torch.arange(net.value_width).view(net.value_heads, -1)[heads].flatten()
    channels = torch.cat([torch.arange(2 * net.key_width), 2 * net.key_width + values])
    projections = interleaved_rows(net) | {
        "tiled.in_proj_qkv_z": _picks(qkv=channels, z=net.channels + values),
        "tiled.in_proj_b_a": _picks(b=heads, a=net.value_heads + heads),
    }
    for part, rows in {"qkv": channels, "z": values, "b": heads, "a": heads}.items():
        projections[f"tiled.in_proj_{part}"] = _picks(**{part: rows})
    projections["tiled.conv1d"] = {"conv1d": Picked(channels, net.channels)}
    is_tiled = 1 < net.key_heads < net.value_heads
    projections["tiled.out_proj"] = {"out_proj": Picked(values, net.value_width, axis=1)} if is_tiled else {}
    return [
        *((f"{x}.weight", f"{whole}.weight", rows) for whole, each in projections.items() for x, rows in each.items()),
        *([] if is_tiled else [("out_proj.weight", "tiled.out_proj.weight", slice(None))]),
        *((name, f"tiled.{name}", Picked(heads, net.value_heads)) for name in ("A", "dt_bias")),
        ("A_log", "A", lambda rates: (-rates).log()),  # llama.cpp stores `-exp(A_log)`.
        ("conv_taps", "conv1d.weight", lambda weight: torch.atleast_2d(weight).flatten(1).T.flatten()),
    ]
