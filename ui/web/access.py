"""Keeps the page to whoever has its address, whose path starts with a secret token.

The token is never put in a cookie, because a browser sends cookies to every port of a host.
"""

import os
import re
import secrets
import sys
import tempfile
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from pathlib import Path
from threading import Thread

from platformdirs import user_state_path
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ui.terminal.output import tell

_TOKEN_BYTES = 24
_REFUSAL = "Open the whole address that `ingot ui` printed. It ends in a token."
_HEADERS = {"Referrer-Policy": "same-origin", "X-Frame-Options": "DENY"}  # A link in a reply must not carry the token.


def token_for(port: int) -> str:
    """Return this account's token for a port. It is kept, so that an open tab outlasts a restart of the server."""
    file = user_state_path("ingot") / f"ui-token-{port}"
    if token := _kept_token(file):
        return token
    token = secrets.token_hex(_TOKEN_BYTES)
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        _write_private(file, token)
    except OSError as error:
        tell(f"warning: cannot write {file} ({error.strerror}), so the address will be another after a restart.")
    return token


def _kept_token(file: Path) -> str | None:
    """Return the file's token, unless another account could have read or written it."""
    with suppress(OSError, ValueError):
        status = file.lstat()
        # Windows closes a profile's folder to other accounts, and has no such owner or mode.
        if sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077):
            token = file.read_text(encoding="ascii")
            return token if re.fullmatch(f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}", token) else None
    return None


def _write_private(file: Path, text: str) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as opened:
        opened.write(text)


@contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """Open the address through a private file that redirects to it, since any account can read a command line."""
    with tempfile.TemporaryDirectory(prefix="ingot-ui-") as folder:
        file = Path(folder, "open.html")
        link = escape(address)
        _write_private(file, f'<meta http-equiv="refresh" content="0;url={link}"><a href="{link}">Open Ingot</a>')
        Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()  # It may wait for the browser to end.
        yield


class TokenGuard:
    """Middleware that refuses a request unless its path starts with the token, and any that another page sends."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        is_allowed = scope["type"] == "lifespan" or self._allows(scope)
        app = self._app if is_allowed else PlainTextResponse(_REFUSAL, 403)
        await app(scope, receive, send_with_headers)

    def _allows(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        given = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        is_own_page = headers.get("origin") in (None, f"http://{headers.get('host')}")
        return secrets.compare_digest(given, self._token) and is_own_page
