"""Measures what a layer's experts are used for, and what rounding each would cost."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import asdict
from math import gcd

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.methods.experts.allocation import WIDTHS, Statistics
from aot.model.decoder import Plan
from aot.model.linears import Storage
from aot.model.reference import Network
from aot.quant.formats import FORMATS, Format
from aot.quant.matrices import check_finite, rounded
from runtime.format.layout import GROUP, banks, round_up

_KINDS = ("gate_up_proj", "down_proj")


def expert_format(bits: int, inputs: int) -> Format:
    """As MC-MoE's, with a scale and a zero point for each 128 inputs. For fewer, if those do not divide the width."""
    return FORMATS[f"int{bits}_zero{gcd(round_up(inputs, GROUP), 4 * GROUP)}"]


def layer_plan(config: ModelConfig, number: int, widths: Sequence[int]) -> Plan:
    return {
        f"layers.{number}.{kind}.{expert}": Storage(expert_format(bits, inputs).name)
        for kind, inputs in zip(_KINDS, (config.hidden_size, config.intermediate_size), strict=True)
        for expert, bits in enumerate(widths)
    }


def gather(network: Network, number: int, x: Tensor) -> Statistics:
    """`x` is what the experts read, `[tokens, hidden]`. One expert is in memory at a time."""
    config, (chances, choices) = network.config, network.route(number, x)
    count, shapes = config.num_local_experts, banks(asdict(config))
    losses = torch.zeros(count, len(WIDTHS))
    for expert, (tokens, weights) in network.shares(chances, choices).items():
        names = [f"model.layers.{number}.{part}.weight" for kind in _KINDS for part in shapes[kind][expert].rows]
        exact = network.expert(number, expert, own := x[tokens])
        for at, bits in enumerate(WIDTHS):
            rounded = {name: _rounded(name, network.tensors[name], bits) for name in names}
            changed = Network(config, ChainMap(rounded, network.tensors)).expert(number, expert, own)  # type: ignore[arg-type]
            losses[expert, at] = ((changed - exact) * weights).norm()
    sums = (choices.flatten().bincount(each, count).tolist() for each in (None, chances.flatten()))
    return Statistics(next(sums), next(sums), losses.tolist())


def _rounded(name: str, matrix: Tensor, bits: int) -> Tensor:
    check_finite(name, matrix := matrix.float())
    return rounded(matrix, expert_format(bits, matrix.shape[1]))
