"""The middleware, apart from any server or engine."""

import asyncio

import pytest
from starlette.requests import ClientDisconnect

from runtime.server.guard import Guard
from runtime.server.metrics import HttpMetrics


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["disconnect", "cancellation"])
def test_a_lost_client_is_counted_however_the_server_reports_it(is_cancelled):
    """Ray Serve's proxy does both, and either may arrive first."""
    metrics = HttpMetrics()

    async def app(scope, receive, send):
        if is_cancelled:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        raise ClientDisconnect

    async def ends_cancelled():
        scope = {"type": "http", "method": "GET", "path": "/health", "headers": [(b"host", b"localhost")]}
        handler = asyncio.create_task(Guard(app, None, "", metrics, error_response=None)(scope, None, None))
        await asyncio.wait([handler])
        return handler.cancelled()

    assert asyncio.run(ends_cancelled()) == is_cancelled
    assert metrics.registry.get_sample_value("ingot_requests_dropped_total") == 1
