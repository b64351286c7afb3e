"""The chat page, in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from runtime import Engine
from runtime.sampling import Sampler
from tests.conftest import INGOT, MARKUP, PARROT_TEXT, run
from ui import app

expect.set_options(timeout=30_000)
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("INGOT_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on PATH, or named by INGOT_TEST_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_NETWORK)


@pytest.fixture
def visit(browser):
    """Opens a page in a fresh profile, and fails the test if the page asks any other address for anything."""
    pages, outside = [], []

    def open_page(address):
        pages.append(page := browser.new_page())
        page.route(
            lambda url: not url.startswith(address), lambda route: (outside.append(route.request), route.abort())
        )
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert outside == []


def say(page, text):
    expect(page.locator(".submit-button")).to_be_visible()
    page.get_by_placeholder("Ask something").fill(text)
    page.get_by_placeholder("Ask something").press("Enter")


def test_the_command_serves_a_chat_where_text_stays_text(parrot, parrot_build, visit):
    with subprocess.Popen([*INGOT, "ui", parrot, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        try:
            page = visit(re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0])
            say(page, MARKUP)
            expect(page.get_by_test_id("user")).to_have_text(MARKUP)
            expect(page.get_by_test_id("bot")).to_contain_text('abc<END>d🦙<img src="x" onerror=')
            expect(page.get_by_test_id("bot").locator("em")).to_have_text("c")
            expect(page.locator("#status")).to_contain_text("tokens/s")
            assert page.locator(".message-content").locator("img, b").count() == 0
            assert page.title() == "Ingot"
        finally:
            server.terminate()


def test_a_port_in_use(parrot_build):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run([*INGOT, "ui", parrot_build, "--no-browser", "--port", taken.getsockname()[1]])
    assert result.returncode == 1
    assert result.stderr.endswith("Choose another with --port.\n")


@pytest.fixture
def served(parrot_build, monkeypatch):
    """The app in this process: its address, its engine, and each conversation that the engine was given."""
    engine, conversations = Engine(parrot_build), []
    chat = engine.chat

    def record(messages, *arguments, **options):
        conversations.append([message["content"] for message in messages])
        return chat(messages, *arguments, **options)

    monkeypatch.setattr(engine, "chat", record)
    blocks, address = app.launch(engine, port=None, open_browser=False)
    yield address, engine, conversations
    blocks.close()


def test_each_page_keeps_its_own_conversation_until_cleared(served, visit):
    address, _, conversations = served
    first, second = visit(address), visit(address)
    for page, text, replies in [(first, "one", 1), (second, "other", 1), (first, "two", 2)]:
        say(page, text)
        expect(page.get_by_test_id("bot").locator("em")).to_have_count(replies)
    first.get_by_label("Clear").click()
    expect(first.get_by_test_id("bot")).to_have_count(0)
    first.get_by_role("button", name="Settings").click()
    first.get_by_label("System prompt").fill("Be brief.")
    say(first, "three")
    expect(first.get_by_test_id("bot")).to_have_count(1)
    assert conversations == [["one"], ["other"], ["one", PARROT_TEXT, "two"], ["Be brief.", "three"]]


def test_a_refused_message_is_not_lost(served, visit):
    page = visit(served[0])
    for text, advice in [("x" * 600, "the model holds 512"), (" ", "empty")]:
        say(page, text)
        expect(page.locator("#status")).to_contain_text(advice)
        expect(page.get_by_placeholder("Ask something")).to_have_value(text)
    expect(page.get_by_test_id("user")).to_have_count(0)


def test_a_reply_streams_and_stop_ends_it(served, visit, monkeypatch):
    (address, engine, conversations), draw = served, Sampler.draw
    page, drawn = visit(address), []

    def stutter(sampler, logits):
        """The first token, slowly and for ever."""
        time.sleep(0.2)
        drawn.append(drawn[0] if drawn else draw(sampler, logits))
        return drawn[0]

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "draw", stutter)
        say(page, "one")
        expect(page.get_by_test_id("bot")).to_contain_text("ababab")
        with page.expect_response("**/cancel"):
            page.locator(".stop-button").click()
    assert len(engine.logits([5] * 512)) == 512, "the stopped reply gave its slots back"
    say(page, "two")
    expect(page.get_by_test_id("bot").locator("em")).to_have_count(1)
    assert conversations[1] == ["one", "ab" * len(drawn), "two"]
