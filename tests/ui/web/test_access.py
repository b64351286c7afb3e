"""Who can reach the app: its token, its port, and other pages."""

import re
import select
import shutil
import socket
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from runtime import IngotError
from tests.ui.web.actions import command, new_page, say
from ui.web import access, app


def ask(address, path, method="GET", **headers):
    """Gives the server's response to a path, which does not start with the token unless the caller puts it there."""
    connection = HTTPConnection(urlsplit(address).netloc)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def test_nothing_is_answered_without_the_token(serve, parrot_build):
    address = serve(parrot_build)
    port, own = urlsplit(address).port, urlsplit(address).path
    routes = app.gr.routes.App.create_app(app.gr.Blocks()).routes
    paths = {re.sub(r"\{.*?\}", "x", each.path) for each in routes if hasattr(each, "path")}
    paths |= {"/", "/sync", "/config", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/file=x"}
    for start in ("", own[:-2], f"{own[:-1]}0", "/%C3%A9"):
        for path in paths:
            for method in ("GET", "POST"):
                response = ask(address, f"{start}/{path.lstrip('/')}", method)
                assert (response.status, own.strip("/") in response.text) == (403, False), path
    for headers, status in [
        ({"Host": f"localhost:{port}"}, 200),
        ({"Host": f"example.invalid:{port}"}, 400),
        ({"Origin": f"http://127.0.0.1:{port}"}, 200),
        ({"Origin": f"http://127.0.0.1:{port + 1}"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert ask(address, f"{own}config", **headers).status == status


def test_a_page_on_another_port_learns_nothing(serve, parrot_build, browser):
    seen = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.send_response(200)
            self.end_headers()

    address = serve(parrot_build)
    with HTTPServer(("127.0.0.1", 0), Neighbour) as neighbour, new_page(browser) as page:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        other = f"http://127.0.0.1:{neighbour.server_port}/"
        page.goto(address)
        say(page, "one")
        assert page.context.cookies() == []
        assert "one" not in page.evaluate("Object.values(localStorage).join()")
        page.evaluate("to => Object.assign(document.createElement('a'), {href: to}).click()", other)
        page.wait_for_url(other)
        assert page.evaluate("document.referrer") == ""
        fetched = "url => fetch(url).then(each => each.text(), () => 'refused')"
        assert page.evaluate(fetched, f"{address}config") == "refused"
        page.close()
        neighbour.shutdown()
    assert seen
    assert urlsplit(address).path.strip("/") not in "".join(seen)


def test_a_token_is_kept_only_while_it_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    state = access.user_state_path("ingot")
    token = access.token_for(7860)
    assert token == access.token_for(7860) != access.token_for(7861)
    file = state / "ui-token-7860"
    assert (state.stat().st_mode & 0o077, file.stat().st_mode & 0o077) == (0, 0)
    file.chmod(0o644)
    assert access.token_for(7860) != token
    file.write_text("")
    assert len(access.token_for(7860)) == len(token)
    shutil.rmtree(state)
    state.touch()  # Nothing can be kept.
    assert access.token_for(7860) != access.token_for(7860)


def test_the_command_opens_a_private_file_and_uses_no_proxy(parrot_build, browser, tmp_path):
    (opener := tmp_path / "opener").write_text(
        f'#!/bin/sh\necho "$@" > "{tmp_path}/draft"; mv "{tmp_path}"/draft "{tmp_path}"/opened\n'
    )
    opener.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as proxy, new_page(browser) as page:
        place = f"127.0.0.1:{proxy.getsockname()[1]}"
        proxies = dict(http_proxy=f"http://{place}", ALL_PROXY=f"socks://{place}", no_proxy="", NO_PROXY="")
        with command(parrot_build, BROWSER=str(opener), **proxies) as address:
            while not (tmp_path / "opened").exists():
                time.sleep(0.05)
            opened = (tmp_path / "opened").read_text().strip()
            assert urlsplit(address).path.strip("/") not in opened
            assert Path(unquote(urlsplit(opened).path)).stat().st_mode & 0o077 == 0
            page.goto(opened, wait_until="commit")
            say(page, "one")
            assert page.url == address
        assert select.select([proxy], [], [], 0)[0] == []


def test_a_port_in_use(serve, parrot_build):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(IngotError, match="another with --port"):
        serve(parrot_build, port=taken.getsockname()[1])
