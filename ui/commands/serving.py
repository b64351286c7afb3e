"""`ingot serve`: serves the HTTP API from one engine here, or from replicas."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.format.builds import whole_number
from runtime.system.errors import IngotError
from ui.commands.common import count, port_from

if TYPE_CHECKING:
    from runtime import Engine
    from runtime.server.service import Service

MAX_REPLICAS = 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=port_from(0), default=8000, help="0 takes any free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="ask clients for this (default: INGOT_API_KEY, or none)")
    help_text = "replies that may be running or waiting in an engine; any more get a 429 (default: %(default)s)"
    add("--queue", type=count, default=256, metavar="N", help=help_text)
    help_text = "let clients add and remove tenants, with the deltas in this folder (default: they may not)"
    add("--delta-dir", type=Path, metavar="DIR", help=help_text)

    add = parser.add_argument_group("replicas, on Ray Serve").add_argument
    replicas = whole_number(1, MAX_REPLICAS)
    add("--replicas", type=replicas, metavar="N", help="run N engines, each with its own cores or GPU")
    add("--max-replicas", type=replicas, metavar="N", help="add more under load, up to N")
    add("--ray-address", metavar="HOST:PORT|auto", help="a cluster that has this machine (default: a local Ray)")
    add("--store", metavar="DIR|URL", help="a shared folder or object store, from which nodes fetch builds and deltas")
    add("--write-config", type=Path, metavar="FILE", help="fill the store and write a Serve config, instead of serving")


def run(options: argparse.Namespace, load: Callable[[], Engine]) -> None:
    from runtime.server.run import serve

    if options.replicas is None:
        for name in ("max_replicas", "ray_address", "store", "write_config"):
            if getattr(options, name) is not None:
                raise IngotError(f"--{name.replace('_', '-')} is for replicas. Say how many, as in --replicas 2.")
        opening = _local_service(options, load)
    else:
        if not find_spec("ray"):
            raise IngotError('--replicas needs Ray. In Ingot\'s folder, run: pip install ".[cluster]"')
        from ui.commands import replicas

        replicas.check(options)
        if options.write_config:
            return replicas.write_config(options)
        opening = replicas.deployed(options)
    serve(opening, options.model, options.host, options.port, options.api_key, options.delta_dir)


@contextmanager
def _local_service(options: argparse.Namespace, load: Callable[[], Engine]) -> Iterator[Service]:
    from runtime.server.local import LocalService
    from runtime.server.run import check_takes_tenants

    service = LocalService(load, options.queue)
    if options.delta_dir:
        check_takes_tenants(service.engine.manifest)
    yield service
