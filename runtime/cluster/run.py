"""Starts and ends a command's replicas. Its own process is their gateway."""

import asyncio
import logging
import re
import threading

from ray import serve

from runtime.cluster.app import replicas, scaling
from runtime.cluster.gateway import Gateway
from runtime.cluster.settings import Settings
from runtime.system.errors import IngotError

_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_SLOW = "Still waiting for replicas. They may be fetching the build, or the cores may be taken: see `ray status`."


def deploy(settings: Settings, name: str, least: int, most: int | None) -> Gateway:
    """It replaces any application of that name, such as one that a killed command left."""
    logging.getLogger("ray.serve").addFilter(lambda _: False)  # The gateway tells of a lost replica itself.
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    application = replicas(settings, **scaling(least, most), max_constructor_retry_count=1, logging_config=_QUIET)
    (patience := threading.Timer(60, logging.getLogger("ingot").warning, [_SLOW])).start()
    try:
        handle = serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        failed = serve.status().applications.get(name)
        told = failed.deployments["Replica"].message if failed and failed.deployments else str(error)
        causes = re.findall(r"IngotError: (.+)", told) or told.strip().splitlines()  # It ends in a traceback.
        raise IngotError(f"A replica did not start. {causes[-1]}") from None
    finally:
        patience.cancel()
    asyncio.run((gateway := Gateway(handle, settings)).start())
    return gateway


def withdraw(name: str) -> None:
    """From a cluster that goes on. A Serve that `deploy` started has no proxy, which a later application might need."""
    if set(serve.status().applications) - {name}:
        serve.delete(name)
    else:
        serve.shutdown()
