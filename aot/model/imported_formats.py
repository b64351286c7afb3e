"""Chooses the formats that keep a quantized checkpoint's codes, and reports on those that cannot be kept."""

import math
from collections import Counter

from aot.checkpoint.reader import Checkpoint, QuantInfo
from aot.model.decoder import Model, Plan
from aot.model.linears import SparseLinear, Storage, Table
from aot.model.weights import kept_format, sources
from aot.progress import say
from aot.quant.formats import F16, FORMATS, INT4, INT8, Format, common_format
from aot.quant.matrices import fake_quantize
from runtime.format.layout import is_router

_SAMPLED_ROWS = 64
_MAX_OVERHEAD = 1  # Bits per weight that a file spends on scales.


def keeping_plan(model: Model, checkpoint: Checkpoint, keeps_all: bool, has_tenants: bool) -> Plan:
    """Return formats that keep the codes: all of them, or else those that are no wider than `model` would make them."""
    plan = {}
    for name, linear in model.matrices.items():
        infos = [checkpoint.quant_info(part) for part in sources(name, model.spec, checkpoint)]
        if keeps_all and not has_tenants and checkpoint.has_f16_tables and isinstance(linear, Table):
            plan[name] = Storage(F16.name)
        if keeps_all and not any(infos) and linear.fmt.quantized and not isinstance(linear, Table):
            plan[name] = Storage(INT8.name)  # Its makers left it as floats, as gpt-oss's attention is.
        if not any(infos) or not linear.fmt.quantized:
            continue
        if not keeps_all and any(not each or each.bits > linear.fmt.bits + _MAX_OVERHEAD for each in infos):
            continue
        orders = {each and each.order for each in infos}
        # A tenant's embedding and head are always int8.
        if (isinstance(linear, Table) and (has_tenants or any(orders))) or len(orders) > 1:
            plan[name] = Storage(INT8.name)
        else:
            formats = [_fitting(each, isinstance(linear, SparseLinear)) for each in infos]
            formats = formats if linear.can_split else [common_format(formats) or INT8]
            plan[name] = Storage.of(formats, is_reordered=any(orders))
    return plan


def _fitting(info: QuantInfo | None, is_sparse: bool) -> Format:
    """Return the format for these codes. If none holds them they get about two bits more, so rounding adds little."""
    if not info:
        return INT8
    if info.fmt and not (is_sparse and info.fmt.spans > 1):  # A panel has one scale for each group.
        return info.fmt
    return next((each for each in (INT4, FORMATS["int5"]) if each.bits_per_weight >= info.bits + 1.2), INT8)


def report(model: Model, checkpoint: Checkpoint) -> None:
    """Say what each kind of codes becomes. A rounding error is measured on some rows of the first such matrix."""
    counts, lines = Counter[tuple[str, str]](), dict[tuple[str, str], str]()
    for name, linear in model.matrices.items():
        for (part, shape), rounded in zip(sources(name, model.spec, checkpoint).items(), linear.formats, strict=True):
            if is_router(part.removesuffix(".weight")):
                continue
            info, fmt = checkpoint.quant_info(part), linear.stored_fmt if isinstance(linear, SparseLinear) else rounded
            key = info.label if info else "Floats", fmt.name
            counts[key] += math.prod(shape)
            if key in lines:
                continue
            size = f"{fmt.bits_per_weight:.3g} bits a weight"
            size += f" for the file's {info.bits:.3g}" if info else ""
            if kept_format(info, linear, rounded) or not fmt.quantized:
                fate = "codes kept in" if fmt.quantized else "widened to" if info else "kept as"
                lines[key] = f"{fate} {fmt.name}, {size}"
            else:
                rows = checkpoint.read(part, *shape, rows=slice(0, None, -(-shape[0] // _SAMPLED_ROWS))).float()
                error = (fake_quantize(rows, rounded) - rows).norm() / rows.norm().clamp(min=1e-30)
                lines[key] = f"rounded to {fmt.name}, {size}, which adds an error of {error:.1%}"
    for key, count in counts.most_common():
        say(f"{key[0]}, {count / counts.total():.0%} of the weights: {lines[key]}.")
