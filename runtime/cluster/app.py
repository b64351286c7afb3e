"""The Serve application: deployed by `ingot serve`, which is then its gateway, or from a config file."""

import asyncio
import logging
import re
import threading
from typing import Any

import yaml
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from runtime.cluster.connection import RARE_METRICS
from runtime.cluster.gateway import Gateway
from runtime.cluster.patches import keep_to_loopback
from runtime.cluster.replica import Replica
from runtime.cluster.router import Router
from runtime.cluster.settings import ClusterSettings, gpus_of
from runtime.server.app import make_app
from runtime.server.connections import KEEP_ALIVE_SECONDS
from runtime.server.guard import resolve_api_key
from runtime.server.run import GRACE_SECONDS, resolve_delta_dir
from runtime.system.errors import IngotError

_TARGET_REQUESTS = 8  # Open requests for each replica, above which autoscaling adds one. Larger batches gain little.
_BEYOND_QUEUE = 32  # Calls that Serve lets through to a full replica, for the replica to refuse.
_DRAIN_SECONDS = 600  # For a replica that is no longer needed to end its replies.
_HEALTH_CHECKS = 4  # Serve gives up on a silent replica after three, and so before the gateway tries another.
_CONTROLLER_SETTINGS = {
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # One that is frozen cannot end itself, and would hold its device.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",  # At ten rounds a second it takes a twentieth of a core.
}
_CONTROLLER = {"runtime_env": {"env_vars": _CONTROLLER_SETTINGS}}
# Ray starts its threads before `share_heap` could run, and each would keep a heap of its own.
_REPLICA_ENVIRONMENT = {"env_vars": {"MALLOC_ARENA_MAX": "1", **RARE_METRICS}}
_NO_ACCESS_LOG = {"enable_access_log": False}  # An address can hold a key or a prompt.
_QUIET = {"log_level": "CRITICAL", **_NO_ACCESS_LOG}
_SLOW = "Still waiting for replicas. They may be fetching the build, or the cores may be taken: see `ray status`."


def scaling(minimum: int, maximum: int | None) -> dict[str, Any]:
    if not maximum or maximum == minimum:
        return {"num_replicas": minimum}
    bounds = {"min_replicas": minimum, "max_replicas": maximum}
    return {"autoscaling_config": {**bounds, "target_ongoing_requests": _TARGET_REQUESTS}}


def replicas(settings: ClusterSettings, **options: Any) -> serve.Application:
    defaults: dict[str, Any] = dict(
        ray_actor_options={
            "num_cpus": settings.threads,
            "num_gpus": len(gpus_of(settings.backend)),
            "runtime_env": _REPLICA_ENVIRONMENT,
        },
        max_ongoing_requests=settings.queue + _BEYOND_QUEUE,
        max_queued_requests=settings.queue + _BEYOND_QUEUE,
        request_router_config={"request_router_class": Router},
        health_check_period_s=2,
        health_check_timeout_s=min(max(settings.hang_seconds / _HEALTH_CHECKS, 3), 30),
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_NO_ACCESS_LOG,
    )
    return serve.deployment(Replica, name="Replica").options(**defaults | options).bind(settings)


class Ingress:
    """The gateway, behind Serve's own proxy."""

    async def __init__(self, handle: DeploymentHandle, settings: ClusterSettings) -> None:  # type: ignore[misc]
        keep_to_loopback()
        if serve.get_replica_context().world_size > 1:
            raise IngotError("Gateway remembers the tenants and conversations, so there must be one. Scale Replica.")
        key, delta_dir = resolve_api_key(), resolve_delta_dir(settings.delta_dir)
        gateway = Gateway(handle, settings)
        await gateway.start()
        self._app = make_app(gateway, key, delta_dir)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(args: dict[str, Any]) -> serve.Application:
    """Return the application for a Serve config's `args`. Stored configs name this as their `import_path`."""
    settings = ClusterSettings.read(args)
    gateway = serve.deployment(
        serve.ingress()(Ingress),
        name="Gateway",
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},  # Workers come and go.
        max_ongoing_requests=2**20,  # The replicas have the limits.
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config=_NO_ACCESS_LOG,
    )
    return gateway.bind(replicas(settings), settings)


def config(settings: ClusterSettings, host: str, port: int, minimum: int, maximum: int | None) -> str:
    """Return the YAML for `serve deploy`, or a RayService's `serveConfigV2`."""
    application = {
        "name": "ingot",
        "route_prefix": "/",
        "import_path": f"{__name__}:build",
        "args": settings.model_dump(mode="json", exclude_none=True),
        "deployments": [{"name": "Replica", **scaling(minimum, maximum)}],
    }
    whole = {
        "http_options": {"host": host, "port": port, "keep_alive_timeout_s": KEEP_ALIVE_SECONDS},
        "logging_config": _NO_ACCESS_LOG,
        "controller_options": _CONTROLLER,
        "applications": [application],
    }
    return yaml.safe_dump(whole, sort_keys=False, width=120)


def deploy(settings: ClusterSettings, name: str, minimum: int, maximum: int | None) -> Gateway:
    """Start the replicas and return their gateway. They replace any of that name that a killed command left."""
    logging.getLogger("ray.serve").addFilter(lambda _: False)  # The gateway tells of a lost replica itself.
    serve.start(proxy_location="Disabled", logging_config=_QUIET, controller_options=_CONTROLLER)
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
    asyncio.run(gateway.start(minimum))
    return gateway


def undeploy(name: str) -> None:
    """Remove the application. If it is the last, stop Serve too: ours has no proxy, which a later one might need."""
    if set(serve.status().applications) - {name}:
        serve.delete(name)
    else:
        serve.shutdown()
