"""`ingot serve`: serves the HTTP API from one engine here, from replicas, or for every model that has been built."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.format.builds import whole_number
from runtime.system.errors import IngotError
from ui.commands import thinking
from ui.commands.common import count, export_options, port_from, positive_number, refuse_options
from ui.terminal.output import tell

if TYPE_CHECKING:
    from runtime import Engine
    from runtime.server.service import Service

MAX_REPLICAS = 1024
KEEP_ALIVE_SECONDS = 300


def _name(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= 256 and text == text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r:.300} is not a name of 1 to 256 printable characters")
    return text


def _seconds(text: str) -> float:
    return {"-1": inf, "0": 0.0}[text] if text in ("-1", "0") else positive_number(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=port_from(0), default=8000, help="0 takes any free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="ask clients for this (default: INGOT_API_KEY, or none)")
    help_text = "replies that may be running or waiting in an engine; any more get a 429 (default: %(default)s)"
    add("--queue", type=count, default=256, metavar="N", help=help_text)
    help_text = "let clients add and remove tenants, with the deltas in this folder (default: they may not)"
    add("--delta-dir", type=Path, metavar="DIR", help=help_text)
    add("--alias", type=_name, metavar="NAME", help="list the model by this name")
    thinking.add_options(parser)

    add = parser.add_argument_group("without a MODEL").add_argument
    help_text = f"unload a model that has been idle for so long; -1 is never (default: {KEEP_ALIVE_SECONDS})"
    add("--keep-alive", type=_seconds, metavar="SECONDS", help=help_text)
    help_text = "for the loaded models and their caches (default: three quarters of the machine's, or most of a GPU's)"
    add("--max-memory", type=positive_number, metavar="GB", help=help_text)

    add = parser.add_argument_group("replicas, on Ray Serve").add_argument
    replicas = whole_number(1, MAX_REPLICAS)
    add("--replicas", type=replicas, metavar="N", help="run N engines, each with its own cores or GPU")
    add("--max-replicas", type=replicas, metavar="N", help="add more under load, up to N")
    add("--ray-address", metavar="HOST:PORT|auto", help="a cluster that has this machine (default: a local Ray)")
    add("--store", metavar="DIR|URL", help="a shared folder or object store, from which nodes fetch builds and deltas")
    help_text = "replace a replica whose step has taken so long, and move its requests (default: 120)"
    add("--step-timeout", type=positive_number, metavar="SECONDS", help=help_text)
    add("--write-config", type=Path, metavar="FILE", help="fill the store and write a Serve config, instead of serving")


def run(options: argparse.Namespace, load: Callable[[], Engine]) -> None:
    from runtime.server.run import serve

    if options.model is not None:
        refuse_options(options, ["keep_alive", "max_memory"], "is for a server of many models. Leave out it or MODEL.")
    if options.replicas is None:
        names = ["max_replicas", "ray_address", "store", "step_timeout", "write_config"]
        refuse_options(options, names, "is for replicas. Say how many, as in --replicas 2.")
    if options.model is None:
        built = [name for name in export_options(options) if name not in ("artifacts", "backend")]
        refuse_options(options, ["alias", "delta_dir", "replicas", *built], "needs a MODEL. Name one, or leave it out.")
        opening = _pool_service(options)
    elif options.replicas is None:
        opening = _local_service(options, load)
    else:
        if not find_spec("ray"):
            raise IngotError('--replicas needs Ray. In Ingot\'s folder, run: pip install ".[cluster]"')
        from ui.commands import replicas

        replicas.check(options)
        if options.write_config:
            return replicas.write_config(options)
        opening = replicas.deployed(options)
    serve(opening, options.host, options.port, options.api_key, options.delta_dir)


@contextmanager
def _pool_service(options: argparse.Namespace) -> Iterator[Service]:
    from aot.cache.store import artifacts_folder
    from runtime.server.pool import PoolService
    from runtime.server.service import ServiceOptions
    from ui.commands.built_models import finder

    find = finder(artifacts_folder(options.artifacts), options.device or options.backend)
    engine_options = {name: getattr(options, name) for name in ("threads", "cache_slots", "window", "speculation")}
    keep_alive = KEEP_ALIVE_SECONDS if options.keep_alive is None else options.keep_alive
    max_memory = options.max_memory and max(int(options.max_memory * 1e9), 1)
    service_options = ServiceOptions(options.queue, thinking=thinking.chosen(options))
    yield PoolService(find, engine_options, service_options, keep_alive, max_memory)


@contextmanager
def _local_service(options: argparse.Namespace, load: Callable[[], Engine]) -> Iterator[Service]:
    from runtime.server.local import LocalService
    from runtime.server.run import check_takes_tenants
    from runtime.server.service import ServiceOptions

    service = LocalService(
        load, ServiceOptions(options.queue, options.alias, (options.given_model,), thinking.chosen(options))
    )
    if options.delta_dir:
        check_takes_tenants(service.engine.manifest)
    tell(str(service.engine.limits), faint=True)
    yield service
