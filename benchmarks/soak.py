"""Send `ingot serve` mixed requests for a long time. It fails on any 5xx or wrong answer, or if memory grows.

Other options go to `ingot serve`. Memory is read from /proc, so this needs Linux.
"""

import argparse
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import linear_regression, median

import psutil

from benchmarks.memory import memory, own_memory
from benchmarks.serving import read_counter, started
from benchmarks.shapes import random_delta
from benchmarks.traffic import RESIDENT, TEMPORARY, TrafficClient
from runtime.format.builds import export
from runtime.format.manifest import Manifest
from runtime.system.errors import IngotError, report_errors

PERIODS, WARM_UP = 15, 3  # The run is cut into periods, of which the first few fill the caches.
MAX_GROWTH = 0.02  # Of the private memory, from the warm-up to the end.
_SAMPLE_SECONDS = 0.25
_SERVING = ("--window=256", "--cache-slots=512")  # Pages are committed as they are written, so a small cache.
_COUNTERS = ("steps", "drafted_tokens", "cached_tokens", "preemptions", "requests_dropped")


@contextmanager
def served(build: Path, options: list[str]) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Start a server with one tenant and the delta of another, and yield it with its port."""
    base = Manifest.load(build).base
    assert base
    with tempfile.TemporaryDirectory() as deltas:
        for name in (RESIDENT, TEMPORARY):
            random_delta(base, Path(deltas, name), only_signs=True)
        tenants = [f"--delta-dir={deltas}", f"--delta={RESIDENT}={Path(deltas, RESIDENT)}"]
        with started(build, *_SERVING, *tenants, *options) as running:
            yield running


def watch(server: subprocess.Popen[str], minutes: float) -> list[float]:
    """Print a row for each period and a line for each process, and return each period's least private memory, in MB.

    A leak raises that floor. A temporary tenant or a long prompt raises only the peak.
    """
    print("| Minute | Private MB: least | median | most | Resident MB: median |\n| --- | --- | --- | --- | --- |")
    began, floors, by_process = time.monotonic(), [], list[dict[str, float]]()
    for minute in (minutes * (period + 1) / PERIODS for period in range(PERIODS)):
        private, resident = list[float](), list[float]()
        by_process.append(least := dict[str, float]())
        while not resident or time.monotonic() < began + 60 * minute:
            if server.poll() is not None:
                raise IngotError(f"The server ended by itself, with status {server.returncode}.")
            with suppress(OSError, psutil.Error):  # One of its children has just ended.
                private.append(memory(server.pid, "RssAnon") / 1e6)
                resident.append(memory(server.pid, "VmRSS") / 1e6)
                for each in [root := psutil.Process(server.pid), *root.children(recursive=True)]:
                    name, size = f"{each.name():.20} ({each.pid})", own_memory(each.pid, "RssAnon") / 1e6
                    least[name] = min(size, least.get(name, size))
            time.sleep(_SAMPLE_SECONDS)
        floors.append(min(private))
        sizes = (min(private), median(private), max(private), median(resident))
        print(f"| {minute:.3g} | {' | '.join(f'{each:.1f}' for each in sizes)} |", flush=True)
    if len(by_process[-1]) > 1:
        for name in by_process[-1]:
            print(f"{name}: {' '.join(f'{each.get(name, 0):.1f}' for each in by_process[WARM_UP:])}")
    return floors


def report_growth(floors: list[float], minutes: float) -> list[str]:
    """Print how memory changed after the warm-up, and return any fault."""
    warm = floors[WARM_UP:]
    slope = linear_regression(range(len(warm)), warm).slope
    growth = slope * (len(warm) - 1) / median(warm)
    print(f"After the warm-up, the least private memory changes by {slope * PERIODS / minutes:+.3f} MB a minute:")
    print(f"{growth:+.2%} in all, where {MAX_GROWTH:.0%} is allowed.")
    return ["memory grew"] if growth > MAX_GROWTH else []


def report_requests(clients: list[TrafficClient]) -> list[str]:
    """Print what the clients sent and got, and return any faults."""
    for name in ("kinds", "statuses"):
        counts = sum((getattr(each, name) for each in clients), Counter[object]())
        print(f"{name.title()}: {', '.join(f'{key}: {count}' for key, count in counts.most_common())}")
    print(f"Tokens received: {sum(each.tokens for each in clients)}")
    print(f"Error events in streams: {sum(each.stream_errors for each in clients)}")
    faults = sum((each.faults for each in clients), Counter[str]())
    return [f"{fault} ({count} times)" for fault, count in faults.most_common(10)]


def report_counters(port: int) -> None:
    """Print the counters that show that the mix reached speculation, reuse and a full cache."""
    for name in _COUNTERS:
        print(f"ingot_{name}_total: {sum(read_counter(port, name)):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=30, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options, serving = parser.parse_known_args()
    with report_errors():
        build = export(options.model, ["--tenants=256"])
        with served(build, serving) as (server, port):
            stop, hosting = threading.Event(), threading.Lock()
            clients = [
                TrafficClient(str(build), port, f"{options.seed} {each}", hosting) for each in range(options.clients)
            ]
            with ThreadPoolExecutor(len(clients)) as pool:
                try:
                    runs = [pool.submit(each.run, stop) for each in clients]
                    floors = watch(server, options.minutes)
                finally:
                    stop.set()
            for each in runs:
                each.result()
            faults = report_requests(clients) + report_growth(floors, options.minutes)
            report_counters(port)
        if server.returncode:
            faults.append(f"after SIGTERM the server's status was {server.returncode}")
        if faults:
            raise IngotError("\n  ".join(["The soak failed:", *faults]))


if __name__ == "__main__":
    main()
