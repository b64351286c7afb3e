"""The app, in Chromium."""

import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from runtime import IngotError, Speculation
from runtime.sampling import Sampler
from tests.conftest import INGOT, MARKUP, PARROT_TEXT, export
from ui import app, saved
from ui.models import Models

expect.set_options(timeout=60_000)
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
        pages.append(page := browser.new_page(permissions=["clipboard-read", "clipboard-write"]))
        page.on("dialog", lambda dialog: dialog.accept())
        page.route(
            lambda url: not url.startswith(address), lambda route: (outside.append(route.request), route.abort())
        )
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert outside == []


@contextmanager
def command(*arguments):
    """Gives the address of `ingot ui`, which must then end cleanly on Ctrl-C."""
    words = [*INGOT, "ui", *arguments, "--no-browser"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == 0
        finally:
            server.kill()


@pytest.fixture
def serve(chats):
    """Starts the app in this process, and gives its address."""
    started = []

    def start(model, export_options=None, port=None, **engine_options):
        while started:
            started.pop().close()
        blocks, address = app.launch(Models(str(model), export_options or {}, engine_options), port, open_browser=False)
        started.append(blocks)
        return address

    yield start
    for blocks in started:
        blocks.close()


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


def box(page):
    return page.get_by_placeholder("Ask something")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    expect(page.locator("#label")).to_contain_text(re.compile("loaded", re.IGNORECASE))
    expect(page.locator(".submit-button")).to_be_visible()
    box(page).fill(text)
    box(page).press("Enter")


def expect_questions(page, *questions):
    expect(page.get_by_test_id("user").locator(".text")).to_have_text(list(questions))
    expect(page.locator(".submit-button")).to_be_visible()


def say(page, text, *earlier):
    send(page, text)
    expect_questions(page, *earlier, text)


def answers(page):
    return page.get_by_test_id("bot").locator(".text")


def stop(page):
    page.locator(".stop-button").click()
    expect(page.locator("#status")).to_contain_text("stopped")


def save(page, chats, name):
    page.get_by_placeholder("Name this chat").fill(name)
    click(page, "Save")
    expect(page.locator("#saving")).to_contain_text(f"Saved as “{name}”")
    return saved.read(chats / f"{name}.json")


@contextmanager
def frames_held(page):
    """As on a busy machine, the page's scripts get their next frame only after the user has acted."""
    page.evaluate("() => { [held, draw] = [[], requestAnimationFrame]; requestAnimationFrame = f => held.push(f) }")
    yield
    page.evaluate("() => { requestAnimationFrame = draw; held.forEach(each => each(performance.now())) }")


def pick(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


@pytest.mark.download
def test_the_command_on_a_real_model(visit):
    with command("smollm2_135m", "--calibration=none", "--window=96") as address:
        first, second = pages = visit(address), visit(address)
        for page in pages:
            page.get_by_role("button", name="Settings").click()
            page.get_by_label("number input for Temperature").fill("0")
            page.get_by_label("Longest reply").fill("24")
        send(first, endless := "x 1 " * 10_000)
        expect(first.locator("#status")).to_contain_text(re.compile(r"It dropped .*Read [1-9]"))
        stop(first)
        click(first, "Edit")
        expect(box(first)).to_have_value(endless)
        send(first, "What is the capital of Italy?")
        say(second, france := "What is the capital of France?")
        expect(answers(first)).to_contain_text("Rome")
        expect(answers(second)).to_contain_text("Paris")
        turns = [france]
        for text in ("谢谢你 🦙🎉", "Say 你好 to me, please.", "And once more, with an emoji 😀"):
            say(second, text, *turns)
            turns.append(text)
        expect(second.locator(".gauge")).to_contain_text(re.compile(r"96 of 96 tokens, \d+ evicted"))
        expect(second.get_by_test_id("user").first.locator(".tools")).to_contain_text("evicted")
        expect(first.locator(".gauge")).not_to_contain_text("evicted")
        send(first, endless)  # Ctrl-C must not wait for this.
        expect(first.locator(".stop-button")).to_be_visible()


def test_text_stays_text(serve, parrot_build, visit):
    page = visit(serve(parrot_build))
    say(page, MARKUP)
    expect(answers(page)).to_contain_text('abc<END>d🦙鬱<img src="x" onerror="document.title=1"><script>document')
    expect(answers(page).locator("em")).to_have_text("c")
    expect(page.locator("#status")).to_contain_text(re.compile(r"prefill [\d,]+ tokens/s.*decode [\d,.]+ tokens/s"))
    click(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == PARROT_TEXT
    page.get_by_label("Model", exact=True).fill(MARKUP)
    page.keyboard.press("Enter")
    click(page, "Load")
    expect(page.locator("#status")).to_contain_text("<script>")
    assert page.locator(".message-content, #status").locator("img, b, script").count() == 0
    assert page.title() == "Ingot"


def test_drafted_tokens_can_be_tinted(serve, parrot_build, visit):
    """The second reply is copied from the first."""
    page = visit(serve(parrot_build, speculation=Speculation(total_token=4)))
    say(page, "hi")
    say(page, "again", "hi")
    expect(page.locator("#status")).to_contain_text(re.compile(r"[23]\.\d\d tokens per step"))
    assert page.locator("#chat mark").count() == 0
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Tint drafted tokens").check()
    expect(answers(page).last.locator("mark").first).to_be_visible()
    assert answers(page).last.text_content() == PARROT_TEXT
    assert page.locator(".message-content").locator("img, b, script").count() == 0
    page.get_by_label("Tint drafted tokens").uncheck()
    expect(page.locator("#chat mark")).to_have_count(0)


def test_stop_resend_retry_edit_and_clear(serve, parrot_build, visit, stutter, chats):
    page = visit(serve(parrot_build, window=64))
    send(page, "one")
    expect(answers(page)).to_contain_text("ababab")
    stop(page)
    stopped = answers(page).inner_text().strip()
    stutter.clear()
    say(page, "你好 🦙", "one")
    assert save(page, chats, "stopped").turns == [("one", stopped), ("你好 🦙", PARROT_TEXT)]
    with frames_held(page):
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Longest reply").fill("2")
    page.get_by_label("Retry").click()
    expect(answers(page)).to_have_text([stopped, "abc<E"])
    page.get_by_role("button", name="Edit", exact=True).first.click()
    expect(box(page)).to_have_value("one")
    expect(page.locator(".to-be-replaced")).to_have_count(4)
    say(page, "uno")
    click(page, "Edit")
    click(page, "Cancel")
    expect(box(page)).to_have_value("")
    say(page, "dos", "uno")
    page.get_by_label("Clear", exact=True).click()
    expect(page.locator(".gauge")).to_contain_text("cache 0 of 64")
    say(page, "fresh")


def test_two_browsers_stream_at_once_and_a_third_waits_for_room(serve, parrot_build, visit, stutter):
    address = serve(parrot_build, window=64, cache_slots=140)
    pages, texts = [visit(address) for _ in range(3)], [letter * 64 for letter in "XYZ"]  # Each fills its window.
    for page, text in zip(pages, texts, strict=True):
        send(page, text)
        expect(page.locator("#status")).to_contain_text("Waiting for" if page is pages[2] else "decode")
    pages[0].close()
    expect(answers(pages[2])).to_contain_text("ababab")
    expect(pages[1].locator(".stop-button")).to_be_visible()
    for page, text in zip(pages[1:], texts[1:], strict=True):
        stop(page)
        expect_questions(page, text)


def test_a_chat_outlasts_a_reload_and_the_server_and_can_be_saved(serve, parrot_build, visit, chats):
    page = visit(address := serve(parrot_build))
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    say(page, "one")
    page.reload()
    expect_questions(page, "one")
    serve(parrot_build, port=urlsplit(address).port)
    say(page, "two", "one")
    turns = [("one", PARROT_TEXT), ("two", PARROT_TEXT)]
    assert save(page, chats, "鬱 & co") == saved.SavedChat("Be brief.", turns, str(parrot_build))

    other = visit(address)
    pick(other, "Saved chat", "鬱 & co")
    click(other, "Open")
    expect_questions(other, "one", "two")
    say(other, "three", "one", "two")
    assert save(other, chats, "鬱 & co") == saved.SavedChat(
        "Be brief.", [*turns, ("three", PARROT_TEXT)], str(parrot_build)
    )
    click(other, "Delete")
    expect(other.locator("#saving")).to_contain_text("Deleted")
    assert list(chats.iterdir()) == []


def test_a_long_chat_shows_its_last_turns_and_keeps_them_all(serve, parrot_build, visit, chats):
    questions = [f"question {number}" for number in range(40)]
    saved.write(saved.SavedChat("", [(each, "# Yes") for each in questions]), chats / "long.json", replace=False)
    page = visit(serve(parrot_build, window=64))
    pick(page, "Saved chat", "long")
    click(page, "Open")
    expect_questions(page, *questions[10:])
    click(page, "Show earlier turns (10)")
    say(page, "more", *questions)
    reopened = save(page, chats, "long")
    assert (reopened.system, len(reopened.turns)) == ("", 41)


def test_a_refused_message_is_not_lost(serve, parrot_build, visit):
    page = visit(serve(parrot_build, window=None))
    for text, advice in [("x" * 600, "tokens, but the model holds 512"), (" ", "empty")]:
        send(page, text)
        expect(page.locator("#status")).to_contain_text(advice)
        expect(box(page)).to_have_value(text)
    expect(page.get_by_test_id("user")).to_have_count(0)


def test_picking_building_and_removing(serve, parrot, parrot_build, artifacts, visit, tmp_path):
    """In a cache of its own, which starts with the compiled parts of the shared one."""
    export(parrot, "--quantization=int8")
    for part in ("mlir", "vmfb"):
        shutil.copytree(artifacts / part, tmp_path / "cache" / part, ignore=shutil.ignore_patterns("*.partial-*"))
    page = visit(serve(parrot, {"artifacts": tmp_path / "cache"}))
    pick(page, "Quantization", "int8")
    send(page, "one")
    expect(page.locator("#status progress")).to_be_visible()
    expect_questions(page, "one")
    expect(page.locator("#label")).to_contain_text("(int8, cpu")

    page.get_by_role("tab", name="Builds").click()
    rows, told = page.locator("#builds tbody tr"), page.locator("#building")
    expect(rows).to_have_text([re.compile(r"int8\s*cpu.*MB\s*current")])
    page.get_by_label("Model to build").fill(str(parrot))
    page.get_by_label("Target").fill("z80")
    click(page, "Build")
    expect(told).to_contain_text("There is no cpu target 'z80'")
    page.get_by_label("Target").fill("")
    click(page, "Build")
    click(page, "Stop the build")
    expect(told).to_contain_text("stopped")
    click(page, "Build")
    expect(rows).to_have_count(2)
    rows.filter(has_text="int8").get_by_role("button", name="Remove").click()
    expect(rows).to_have_text([re.compile("int4")])
    assert [path.name for path in (tmp_path / "cache/builds").iterdir()] == [parrot_build.name]

    rows.get_by_role("button", name="Chat").click()
    expect(page.get_by_label("Quantization")).to_have_value("int4")
    say(page, "two", "one")
    expect(page.locator("#label")).to_contain_text("(int4, cpu")


def test_only_this_machines_names_are_answered(serve, parrot_build):
    port = urlsplit(serve(parrot_build)).port
    for name, status in [("localhost", 200), ("example.invalid", 400)]:
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/config", headers={"Host": f"{name}:{port}"})
        assert connection.getresponse().status == status
        connection.close()


def test_a_port_in_use(serve, parrot_build):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(IngotError, match="another with --port"):
        serve(parrot_build, port=taken.getsockname()[1])


def test_tenants_answer_side_by_side(serve, visit, stutter, parrot, parrots):
    deltas = {"short": parrots["short"], "<b>long</b>": parrots["long"]}
    page = visit(serve(export(parrot, "--tenants=4"), deltas=deltas))
    page.get_by_role("tab", name="Compare").click()
    prompt, texts = page.get_by_placeholder("Ask them all"), page.locator("#answers section .text")
    prompt.press("Enter")
    expect(page.locator("#answers")).to_contain_text("The message is empty")

    prompt.fill("hi")
    prompt.press("Enter")
    expect(texts).to_contain_text(["YesYesYes", "WellWellWell"])  # Neither has ended.
    click(page, "Stop")
    expect(page.locator("#answers section .note")).to_contain_text(["stopped", "stopped"])

    stutter.clear()
    page.get_by_label("The base").check()
    click(page, "Compare")
    expect(texts).to_contain_text(["<script>", "Yes!", "Well<i>, if I must"])
    expect(page.locator("#answers h3")).to_have_text([parrot.name, *deltas])
    expect(page.locator("#answers :is(b, i, img, script)")).to_have_count(0)
    assert len({each.bounding_box()["y"] for each in texts.all()}) == 1
