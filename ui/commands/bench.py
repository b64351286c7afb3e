"""`ingot bench`: measures prefill and decode speed, and can profile the kernels."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

from runtime import Engine, Sampling
from runtime.bench.speed import measure, reply_to_time, speeds
from ui.terminal import output

if TYPE_CHECKING:
    from runtime.bench.kernels import KernelTime
    from runtime.bench.profile import Profile

_ROUNDS = 3


def run(engine: Engine, options: argparse.Namespace) -> None:
    sampling = Sampling(seed=0)
    sizes = (options.prompt_tokens, options.new_tokens)
    measure(engine, 1, 1, sampling, options.tenant)  # Brings the weights into memory.
    new_reply = partial(reply_to_time, engine, *sizes, sampling, options.tenant, engine.speculation)
    replies = [new_reply().finish() for _ in range(_ROUNDS)]
    prefill, decode = map(median, zip(*map(speeds, replies), strict=True))
    found = None
    if options.profile:
        from runtime.bench.profile import profile

        found = profile(engine, new_reply, options.threads, options.tenant)
    if options.json:
        fields = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        fields |= output.build_fields(replies[-1], engine)
        print(json.dumps(fields | {"profile": _fields(found)} if found else fields))
        return
    print(engine.manifest.label)
    print(f"prefill of {sizes[0]} tokens: {prefill:.1f} tokens/s")
    print(f"decode of {sizes[1]} tokens: {decode:.1f} tokens/s")
    if sparsity := replies[-1].sparsity:
        print(f"sparsity reached: {sparsity}")
    if (skipped := replies[-1].experts_skipped) is not None:
        print(f"experts skipped: {skipped:.1%}")
    if found:
        _print_profile(found)


def _fields(found: Profile) -> dict[str, Any]:
    return {
        name: [each._asdict() for each in value] if isinstance(value, list) else value
        for name, value in asdict(found).items()
    }


def _print_profile(found: Profile) -> None:
    seconds, host = found.seconds_per_token, found.host_seconds_per_token
    print(f"\nhost work: {1000 * host:.2f} ms of a token's {1000 * seconds:.2f} ms ({host / seconds:.1%})")
    if not (found.memory_bytes_per_second and found.decode_kernels and found.prefill_kernels):
        print("Kernels and memory are timed only on a CPU.")
        return
    reached = "experts, thresholds, tenants or draft tokens make the bytes read vary"
    if found.bytes_per_token:
        reached = f"a token reads {found.bytes_per_token / 1e6:.1f} MB, at {found.bandwidth_share:.0%} of that"
    print(f"memory bandwidth: {found.memory_bytes_per_second / 1e9:.1f} GB/s; {reached}")
    _print_kernels("a decode step", found.decode_kernels)
    _print_kernels("the prompt's last chunk", found.prefill_kernels)


def _print_kernels(title: str, kernels: list[KernelTime]) -> None:
    total = sum(each.seconds for each in kernels)
    print(f"\n{f'Kernels in {title}':40}{'calls':>6}{'ms':>10}{'share':>8}")
    for name, calls, seconds in kernels:
        print(f"{name:40}{calls:6}{1000 * seconds:10.3f}{seconds / total:8.1%}")
