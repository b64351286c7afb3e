"""A browser, and the app for it to open. INGOT_TEST_BROWSER may name a Firefox."""

import os
import shutil
import threading
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from platformdirs import user_state_path
from playwright.sync_api import expect, sync_playwright

from runtime.scheduler.sampling import Sampler
from tests.ui.web.actions import new_page
from ui.chat.models import ModelPool
from ui.web import app

expect.set_options(timeout=20_000)
_NO_NETWORK = [
    *["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"],
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NO_HOSTS = {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 0}
_NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # An emulated one only costs time.


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("INGOT_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on PATH, or named by INGOT_TEST_BROWSER")
    with sync_playwright() as playwright:
        if "firefox" in os.path.basename(path):  # Over WebDriver BiDi, which an unpatched one speaks.
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path, firefox_user_prefs=_NO_HOSTS)
        else:
            yield playwright.chromium.launch(executable_path=path, args=[*_NO_NETWORK, *_NO_GPU])


@pytest.fixture(scope="package", autouse=True)
def tokens(tmp_path_factory):
    """The tests share their tokens, and so the app's address, under which the browser caches its scripts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def forgetful(tokens):
    (user_state_path("ingot") / "page.json").unlink(missing_ok=True)


@pytest.fixture(scope="package")
def idle_tabs():
    """Tabs of earlier tests, each in a profile of its own. One loads Gradio four times as cheaply as a new tab."""
    return []


@pytest.fixture
def open_page(browser, idle_tabs):
    """Opens a page with empty storage, and fails the test if the page asks any other address for anything."""
    opened, outside = [], []

    def answer(dialog):
        """Say what the page's `answer` is, and note the question."""
        dialog.page.asked.append(dialog.message)
        dialog.dismiss() if dialog.page.answer is None else dialog.accept(dialog.page.answer)

    def new_tab():
        page = new_page(browser)
        page.on("dialog", answer)
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        return page

    def open_at(address):
        def check(request):
            if not request.url.startswith((site, f"blob:{site}")):
                outside.append(request.url)

        site = f"http://{urlsplit(address).netloc}/"
        page = idle_tabs.pop() if idle_tabs else new_tab()
        opened.append((page, check))
        page.answer, page.asked, page.errors = "", [], []
        page.on("request", check)
        page.goto(site)  # The server's refusal, which runs no script.
        page.evaluate("() => { sessionStorage.clear(); localStorage.clear() }")
        page.set_viewport_size({"width": 1280, "height": 720})
        page.goto(address)
        expect(page.locator("#label")).not_to_be_empty()
        return page

    yield open_at
    for page, check in reversed(opened):
        if not page.is_closed():
            page.goto("about:blank")
            page.remove_listener("request", check)
            idle_tabs.append(page)
    assert (outside, [error for page, _ in opened for error in page.errors]) == ([], [])


@pytest.fixture
def serve(chats):
    """Starts the app in this process, and gives its address."""
    with ExitStack() as started:

        def start(model, export_options=None, port=None, tenant=None, **engine_options):
            started.close()
            models = ModelPool(str(model), export_options or {}, engine_options, tenant)
            return started.enter_context(app.serving(models, port))

        start.stop = started.close
        yield start


@pytest.fixture
def stutter(monkeypatch):
    """While it is set, each reply repeats its first token slowly, so that a test has time to act."""
    on, draw, first = threading.Event(), Sampler.sample, {}

    def slow(sampler, logits):
        if not on.is_set():
            return draw(sampler, logits)
        time.sleep(0.1)
        return first.setdefault(sampler, draw(sampler, logits))

    monkeypatch.setattr(Sampler, "sample", slow)
    on.set()
    return on
