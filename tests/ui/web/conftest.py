"""A browser, and the app for it to visit."""

import os
import shutil
import threading
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from runtime.scheduler.sampling import Sampler
from ui.chat.models import Models
from ui.web import access, app

expect.set_options(timeout=20_000)
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("INGOT_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on PATH, or named by INGOT_TEST_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_NETWORK)


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """The folder of the page's tokens."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return access.user_state_path("ingot")


@pytest.fixture
def visit(browser):
    """Opens a page in a fresh profile, and fails the test if the page asks any other address for anything."""
    pages, outside = [], []

    def open_page(address):
        pages.append(page := browser.new_page(permissions=["clipboard-read", "clipboard-write"]))
        page.on("dialog", lambda dialog: dialog.accept())
        site = f"http://{urlsplit(address).netloc}/"
        page.route(lambda url: not url.startswith(site), lambda route: (outside.append(route.request), route.abort()))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert outside == []


@pytest.fixture
def serve(chats):
    """Starts the app in this process, and gives its address."""
    with ExitStack() as started:

        def start(model, export_options=None, port=None, tenant=None, **engine_options):
            started.close()
            models = Models(str(model), export_options or {}, engine_options, tenant)
            return started.enter_context(app.serving(models, port))

        yield start


@pytest.fixture
def stutter(monkeypatch):
    """While it is set, each reply repeats its first token slowly, so that a test has time to act."""
    on, draw, first = threading.Event(), Sampler.draw, {}

    def slow(sampler, logits):
        if not on.is_set():
            return draw(sampler, logits)
        time.sleep(0.1)
        return first.setdefault(sampler, draw(sampler, logits))

    monkeypatch.setattr(Sampler, "draw", slow)
    on.set()
    return on
