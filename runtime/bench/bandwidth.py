"""How fast this machine reads memory, and how much of it a decode step must read."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from runtime.executor.memory import lookup_only_parameters, reserve
from runtime.format.manifest import Manifest
from runtime.system import cpu
from runtime.system.hardware import host_memory

_SIZE = 2**30  # Far more than a processor's caches hold.


class Bandwidth:
    def __init__(self, threads: int | None) -> None:
        memory = np.frombuffer(reserve(min(_SIZE, host_memory() // 8)), np.uint64)
        for start in range(0, len(memory), 2**20):  # No two pages are alike, or a hypervisor might merge them.
            piece = memory[start : start + 2**20]
            piece[:] = np.arange(start, start + len(piece))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._parts = np.array_split(memory.view(np.uint8), min(threads or cores, cpu.quota() or cores))

    def measure(self) -> float:
        """Return bytes per second: the best of three passes, in which each thread reads a part from start to end."""
        seconds = []
        with ThreadPoolExecutor(len(self._parts)) as pool:
            for _ in range(3):
                began = time.perf_counter()
                list(pool.map(np.max, self._parts))
                seconds.append(time.perf_counter() - began)
        return sum(each.nbytes for each in self._parts) / min(seconds)


def bytes_per_token(manifest: Manifest, context: int) -> int | None:
    """Return the bytes of weights and KV cache that a step reads, or None if experts or thresholds make it vary."""
    sizes = manifest.parameters
    if manifest.thresholds or any(".router." in name for name in sizes):
        return None
    cache = manifest.read_bytes(context) + manifest.state_bytes  # A recurrent state is written as well as read.
    return sum(sizes.values()) - sum(sizes[name] for name in lookup_only_parameters(sizes)) + cache
