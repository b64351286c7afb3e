"""The two patches for which Ray 2.61 has no public interface. Each fails at once if Ray renames what it replaces."""

from contextlib import AbstractContextManager
from unittest.mock import patch

_LOOPBACK = {"127.0.0.1": "127.0.0.1:0", "::1": "[::1]:0"}


def without_dashboard() -> AbstractContextManager[object]:
    """Skip the head's API server. Even with the dashboard and reports off, it asks clouds' metadata addresses."""
    return patch("ray._private.node.Node.start_api_server")


def keep_to_loopback() -> None:
    """Keep the port that Serve opens after a deployment's constructor on loopback, if its node has only that."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if (own := get_node_ip_address()) in _LOOPBACK:
        listen = replica.add_port_to_grpc_server
        patch.object(replica, "add_port_to_grpc_server", lambda server, _: listen(server, _LOOPBACK[own])).start()
