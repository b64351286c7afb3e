"""Where a step's time goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from runtime.bench.bandwidth import Bandwidth, bytes_per_token
from runtime.bench.kernels import KernelTime, time_kernels
from runtime.bench.speed import random_prompt
from runtime.engine.engine import Engine
from runtime.engine.reply import Reply
from runtime.format.batch import Batch, Chunk
from runtime.scheduler.limits import PREFILL_CHUNK

_ROUNDS = 5
_REPLAY_SECONDS, _MIN_REPLAYS, _MAX_REPLAYS = 1.0, 3, 100


@dataclass(frozen=True)
class Profile:
    """Where decoding's time goes. A GPU or a split model has only the first two fields."""

    seconds_per_token: float
    host_seconds_per_token: float  # The calling thread's processor time: Python, sampling, and IREE's own calls.
    memory_bytes_per_second: float | None = None
    bytes_per_token: int | None = None
    bandwidth_share: float | None = None
    decode_kernels: list[KernelTime] | None = None
    prefill_kernels: list[KernelTime] | None = None  # Of the prompt's last chunk.


def decode_times(reply: Reply) -> tuple[float, float]:
    """Finish a reply, and return the seconds per token and the host's share of them."""
    pieces = reply.pieces()
    while not reply.token_ids:
        next(pieces)
    began = time.thread_time()
    for _ in pieces:
        pass
    count = len(reply.token_ids) - 1
    return reply.decode_seconds / count, (time.thread_time() - began) / count


def profile(engine: Engine, new_reply: Callable[[], Reply], threads: int | None, tenant: str | None) -> Profile:
    """Profile some replies. Bandwidth is measured around each, since on a shared host it drifts within seconds."""
    if engine.manifest.backend != "cpu" or engine.manifest.split:
        return Profile(*map(median, zip(*(decode_times(new_reply()) for _ in range(_ROUNDS)), strict=True)))
    bandwidth = Bandwidth(threads)
    rounds = []
    for _ in range(_ROUNDS):
        before = bandwidth.measure()
        reply = new_reply()
        seconds, host = decode_times(reply)
        rate = (before + bandwidth.measure()) / 2
        rounds.append((seconds, host, rate, seconds * rate))
    del bandwidth
    seconds, host, rate, readable = map(median, zip(*rounds, strict=True))
    length = reply.prompt_tokens
    context = length + len(reply.token_ids) // 2
    is_plain = tenant is None and not any(reply.drafted)
    size = bytes_per_token(engine.manifest, context) if is_plain else None

    def kernels(count: int, held: int, expected_seconds: float) -> list[KernelTime]:
        tokens = random_prompt(engine.manifest.shape.vocab_size, count)
        chunk = Chunk(tokens, range(held), 1, tenant=engine.registry.find(tenant).key, generated=int(held > length))
        repeats = min(max(round(_REPLAY_SECONDS / expected_seconds), _MIN_REPLAYS), _MAX_REPLAYS)
        batch = Batch.causal([chunk], engine.limits.attention_window).with_window(engine.limits.layer_window)
        if engine.limits.recurrent_states:
            batch = batch.with_states({held - count - 1: 0, held - 1: 1})
        return time_kernels(engine, batch, threads, repeats)

    decode = kernels(1, context, seconds)
    chunk_size = min(length, PREFILL_CHUNK)
    prefill = kernels(chunk_size, length, reply.prefill_seconds * chunk_size / length)
    return Profile(seconds, host, rate, size, size and size / readable, decode, prefill)
