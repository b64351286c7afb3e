"""Starts and ends a command's replicas. Its own process is their gateway."""

import asyncio
import logging
import re
import threading

from ray import serve

from runtime.cluster.app import replicas, scaling
from runtime.cluster.gateway import Gateway
from runtime.cluster.settings import ClusterSettings
from runtime.system.errors import IngotError

_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_SLOW = "Still waiting for replicas. They may be fetching the build, or the cores may be taken: see `ray status`."


def deploy(settings: ClusterSettings, name: str, minimum: int, maximum: int | None) -> Gateway:
    """Start the replicas and return their gateway. They replace any of that name that a killed command left."""
    logging.getLogger("ray.serve").addFilter(lambda _: False)  # The gateway tells of a lost replica itself.
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    application = replicas(settings, **scaling(minimum, maximum), max_constructor_retry_count=1, logging_config=_QUIET)
    slow_warning = threading.Timer(60, logging.getLogger("ingot").warning, [_SLOW])
    slow_warning.start()
    try:
        handle = serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        failed = serve.status().applications.get(name)
        message = failed.deployments["Replica"].message if failed and failed.deployments else str(error)
        causes = re.findall(r"IngotError: (.+)", message) or message.strip().splitlines()  # It ends in a traceback.
        raise IngotError(f"A replica did not start. {causes[-1]}") from None
    finally:
        slow_warning.cancel()
    gateway = Gateway(handle, settings)
    asyncio.run(gateway.start())
    return gateway


def undeploy(name: str) -> None:
    """Remove the application. If it is the last, stop Serve too: ours has no proxy, which a later one might need."""
    if set(serve.status().applications) - {name}:
        serve.delete(name)
    else:
        serve.shutdown()
