"""What Ray 2.61 has no setting for. Each fails at once if Ray renames what it replaces."""

from contextlib import AbstractContextManager
from unittest.mock import patch

_LOOPBACK = {"127.0.0.1": "127.0.0.1:0", "::1": "[::1]:0"}


def without_dashboard() -> AbstractContextManager[object]:
    """With the dashboard and usage reports off, a head still starts a process that asks clouds' metadata addresses."""
    return patch("ray._private.node.Node.start_api_server")


def without_announcements() -> AbstractContextManager[object]:
    """Ray would print each death on stdout, even those of its own orderly shutdown."""
    return patch("ray._private.worker._worker_logs_enabled", False)


def keep_to_loopback() -> None:
    """In a deployment's constructor. Serve next opens a port on every address, even if its node has only loopback."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if (own := get_node_ip_address()) in _LOOPBACK:
        listen = replica.add_port_to_grpc_server
        patch.object(replica, "add_port_to_grpc_server", lambda server, _: listen(server, _LOOPBACK[own])).start()
