"""What a user does with the app, for the tests to do."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.conftest import INGOT
from ui.chat import saved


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


def box(page):
    return page.get_by_placeholder("Ask something")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    expect(page.locator("#label")).to_contain_text(re.compile("loaded", re.IGNORECASE))
    expect(page.locator(".submit-button")).to_be_visible()
    box(page).fill(text)
    box(page).press("Enter")


def expect_messages(page, *questions):
    expect(page.get_by_test_id("user").locator(".text")).to_have_text(list(questions))
    expect(page.locator(".submit-button")).to_be_visible()


def say(page, text, *earlier):
    send(page, text)
    expect_messages(page, *earlier, text)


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


def open_chat(page, name):
    pick(page, "Saved chat", name)
    click(page, "Open")
