"""Starts a Ray of our own, or joins a cluster."""

import logging
import os
import re
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from typing import Any

from runtime.cluster.patches import without_dashboard
from runtime.system import cpu
from runtime.system.errors import IngotError, first_line

# Ray reads these as it is imported, so this module imports it late.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, on Linux too.
RARE_METRICS = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000"}  # Serve's own, which are not those of /metrics.
# With no dashboard nobody reads these, and the record of the last 100,000 calls would grow for hours.
_NO_RECORDS = {
    f"RAY_{each}": "0" for each in ("task_events_report_interval_ms", "enable_timeline", "enable_metrics_collection")
}
_OBJECT_STORE_BYTES = 2**28  # It holds only long prompts and large events, on their way.


@contextmanager
def connected(address: str | None, gpus: int) -> Iterator[None]:
    """Connect to the Ray cluster at `address`, or else to a private one with so many GPUs, for the block."""
    os.environ |= NO_REPORTS | RARE_METRICS
    if address is None:  # The token keeps this machine's other users from running code in it.
        os.environ |= ON_LOOPBACK | _NO_RECORDS | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    else:
        _check_reachable(address)
    import ray

    with ExitStack() as stack:
        # A socket's path must be short, and TMPDIR need not be.
        scratch = stack.enter_context(tempfile.TemporaryDirectory("-ray", "ingot-", "/tmp", ignore_cleanup_errors=True))
        # Ray prints each worker's death on stdout, even those of its own orderly shutdown.
        stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        if address is None:
            os.environ["RAY_TMPDIR"] = scratch
        stack.callback(ray.shutdown)
        own: dict[str, Any] = dict(
            num_cpus=cpu.cores(),
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
        )
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:  # Ray puts the current folder on its workers' import path.
            with chdir(scratch), without_dashboard():
                options = {} if address else own
                ray.init(address or "local", logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except Exception as error:
            work = f"join Ray at {address}" if address else "start Ray"
            advice = "This machine must be one of its nodes. " if address else ""
            raise IngotError(f"Cannot {work}. {advice}Ray says: {first_line(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)
        yield


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens there. Ray would keep trying for minutes."""
    if address == "auto":
        return
    if not (parts := re.fullmatch(r"\[?([\w.:%-]+?)\]?:(\d{1,5})", address, re.ASCII)):
        raise IngotError(f"--ray-address is {address!r}. Give the head's HOST:PORT, as `ray start` prints it, or auto.")
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
    except (OSError, OverflowError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise IngotError(f"No Ray answers at {address} ({cause}). Start one with `ray start --head`.") from None
