"""The app, in Chromium."""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from runtime import IngotError, Speculation
from runtime.sampling import Sampler
from tests import tiny
from tests.conftest import INGOT, MARKUP, PARROT_TEXT, export, need_device
from ui import access, app, saved
from ui.models import Models

expect.set_options(timeout=20_000)
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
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


@contextmanager
def command(*arguments, **variables):
    """Gives the address of `ingot ui`, which must then end cleanly on Ctrl-C."""
    words, environment = [*INGOT, "ui", *arguments], os.environ | variables
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\w+/", server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == 0
        finally:
            server.kill()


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


def enter(page, label, text):
    field = page.get_by_label(label, exact=True)
    field.fill("")
    field.press_sequentially(text)
    field.press("Enter")


def load(page, model=None):
    expect(page.locator("#label")).to_contain_text(re.compile("loaded", re.IGNORECASE))
    if model:
        page.get_by_label("Model", exact=True).fill(str(model))
        page.keyboard.press("Enter")
    click(page, "Load")


def recommend(checkpoint, **settings):
    tiny.edit_json(checkpoint / "generation_config.json", do_sample=True, **settings)


def open_chat(page, name):
    pick(page, "Saved chat", name)
    click(page, "Open")


def ask(address, path, method="GET", **headers):
    """Gives the server's response to a path, which does not start with the token unless the caller puts it there."""
    connection = HTTPConnection(urlsplit(address).netloc)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


@pytest.fixture
def drawn_with(monkeypatch):
    """The sampling settings of each reply."""
    found, start = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda *given: found.append(given[1]) or start(*given))
    return found


@pytest.mark.download
def test_the_command_on_a_real_model(visit):
    with command("smollm2_135m", "--calibration=none", "--window=96", "--no-browser") as address:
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
    assert serve(parrot_build, port=urlsplit(address).port) == address
    say(page, "two", "one")
    page.reload()
    expect_questions(page, "one", "two")
    turns = [("one", PARROT_TEXT), ("two", PARROT_TEXT)]
    assert save(page, chats, "鬱 & co") == saved.SavedChat("Be brief.", turns, str(parrot_build))

    other = visit(address)
    open_chat(other, "鬱 & co")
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
    saved.write(saved.SavedChat("", [(each, "# Yes") for each in questions]), chats / "long.json")
    page = visit(serve(parrot_build, window=64))
    open_chat(page, "long")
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
    expect(answers(page)).to_have_count(1, timeout=120_000)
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


def test_nothing_is_answered_without_the_token(serve, parrot_build):
    address = serve(parrot_build)
    port, own = urlsplit(address).port, urlsplit(address).path
    routes = app.gr.routes.App.create_app(app.gr.Blocks()).routes
    paths = {re.sub(r"\{.*?\}", "x", each.path) for each in routes if hasattr(each, "path")}
    paths |= {"/", "/config", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/file=x"}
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
    with HTTPServer(("127.0.0.1", 0), Neighbour) as neighbour, browser.new_page() as page:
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


def test_a_token_is_kept_only_while_it_is_private(state):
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
    with socket.create_server(("127.0.0.1", 0)) as proxy, browser.new_page() as page:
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


def test_answers_of_the_same_steps_have_the_same_speed(serve, visit, stutter, parrot, parrots):
    page = visit(serve(export(parrot, "--tenants=4"), deltas=parrots, speculation=Speculation(method="off")))
    page.get_by_role("tab", name="Compare").click()
    page.get_by_label("Longest answer").fill("6")
    page.get_by_placeholder("Ask them all").fill("hi")
    click(page, "Compare")
    notes = page.locator("#answers section .note")
    expect(notes).to_contain_text(["(6 written), cut off at the token limit, temperature 0.7, top_p 0.95"] * 2)
    expect(page.get_by_label("Temperature for all")).to_have_attribute("placeholder", "Each one's own: 0.7")
    speeds = [float(re.search(r"decode (\S+)", each)[1].replace(",", "")) for each in notes.all_inner_texts()]
    assert max(speeds) < 10  # Each step sleeps for a fifth of a second.


def test_the_tenant_answers_however_its_base_is_picked(serve, visit, parrot, parrot_build, parrots):
    build = export(parrot, "--tenants=4")
    page = visit(serve(parrot, {"tenants": 4}, tenant="short", deltas=parrots))
    load(page, f"{parrot}/")
    say(page, "one")
    for name in (build.name, parrot_build.name):
        page.get_by_role("tab", name="Builds").click()
        page.locator(f'#builds button[name="chat"][value="{name}"]').click()
        expect(page.get_by_label("Model", exact=True)).to_have_value(name)
        send(page, "two")
        expect_questions(page, "one", "two")
    expect(page.locator("#status")).to_contain_text("no room for the tenants, so short cannot answer")
    expect(answers(page)).to_have_text(["Yes!", "Yes!"])


def test_a_build_shows_its_own_device(serve, parrot_build, visit):
    need_device("vulkan")
    page = visit(serve(parrot_build))
    page.get_by_label("Device").click()
    page.get_by_role("option", name=re.compile("vulkan")).first.click()
    expect(page.get_by_text("This build runs on cpu")).to_be_visible()
    expect(page.get_by_label("Device")).to_have_value("cpu")


def test_load_follows_the_checkpoint_and_the_settings_follow_the_model(serve, parrot, visit, tmp_path, drawn_with):
    model = shutil.copytree(parrot, tmp_path / "model")
    recommend(model, temperature=0.62, top_k=300, top_p=0.8)
    page = visit(serve(model))
    page.get_by_role("button", name="Settings").click()
    sliders = [page.get_by_label(f"number input for {each}") for each in ("Temperature", "Top-k", "Top-p")]

    def expect_settings(*values):
        count = len(drawn_with)
        send(page, f"question {count}")
        expect(page.get_by_test_id("user").last).to_contain_text(f"question {count}")
        for slider, value in zip(sliders, values, strict=True):
            expect(slider).to_have_value(str(value))
        assert drawn_with[-1][:3] == values

    expect_settings(0.62, 300, 0.8)
    sliders[2].fill("0.5")
    tiny.save_parrot(model, ["Retrained"])
    recommend(model, temperature=0.3, top_k=7, top_p=0.9)
    export(model)
    load(page)
    expect(sliders[0]).to_have_value("0.3")
    expect_settings(0.3, 7, 0.5)
    expect(answers(page).last).to_have_text("Retrained")
    page.reload()
    page.get_by_role("button", name="Settings").click()
    expect_settings(0.3, 7, 0.5)
    click(page, "Use the model's sampling")
    expect_settings(0.3, 7, 0.9)


def test_two_tabs_save_one_chat_and_enter_takes_the_typed_name(serve, parrot_build, visit, chats):
    for name in ("run-100", "run-1000"):
        saved.write(saved.SavedChat(" Exact.\n", [(name, "Yes")]), chats / f"{name}.json")
    address = serve(parrot_build)
    first, second = visit(address), visit(address)
    for page, text in [(first, "A"), (second, "B")]:
        enter(page, "Saved chat", "run-100")
        click(page, "Open")
        expect_questions(page, "run-100")
        say(page, text, "run-100")
    assert save(first, chats, "run-100").system == " Exact.\n"
    second.get_by_role("button", name="Settings").click()
    second.get_by_label("System prompt", exact=True).fill("Changed.")
    click(second, "Save")
    expect(second.locator("#saving")).to_contain_text("Saved as “run-100 (2)”. “run-100” has been changed")
    both = [saved.read(chats / f"{name}.json") for name in ("run-100", "run-100 (2)")]
    assert [(each.system, each.turns[-1][0]) for each in both] == [(" Exact.\n", "A"), ("Changed.", "B")]
    second.reload()
    expect_questions(second, "run-100", "B")
    assert save(second, chats, "reloaded").system == "Changed."

    enter(first, "Model", "smollm2_1")
    expect(first.get_by_label("Model", exact=True)).to_have_value("smollm2_1")
    first.get_by_label("Saved chat", exact=True).fill("")
    first.keyboard.type("reloa")
    expect(first.get_by_role("option", name="reloaded")).to_be_visible()
    first.keyboard.press("ArrowDown")
    first.keyboard.press("Enter")
    expect(first.get_by_label("Saved chat", exact=True)).to_have_value("reloaded")
    first.get_by_role("tab", name="Builds").click()
    enter(first, "Model to build", "smollm2_1")
    expect(first.get_by_label("Model to build")).to_have_value("smollm2_1")


def test_new_chat_during_a_reply_clears_the_page(serve, parrot_build, visit, stutter):
    page = visit(serve(parrot_build))
    for _ in range(3):
        send(page, "erased")
        expect(answers(page)).to_contain_text("abab")
        click(page, "New chat")
        expect(page.locator(".gauge")).to_contain_text("cache 0 of")
        page.wait_for_timeout(700)  # The reply's own event has ended by then.
        expect_questions(page)
        assert "erased" not in page.evaluate("sessionStorage.getItem('ingot-chat')")
