"""What a user does with the app, for the tests to do."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.conftest import INGOT


@contextmanager
def command(*arguments, **variables):
    """Gives the address of `ingot ui`, which must then end cleanly on Ctrl-C."""
    words, environment = [*INGOT, "ui", *arguments], os.environ | variables
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\w+/", server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert not re.search("Traceback|nanobind", server.communicate(timeout=60)[1])
            assert server.returncode == 0
        finally:
            server.kill()


def new_page(browser):
    is_chromium = browser.browser_type.name == "chromium"
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"] * is_chromium)


def field(page, label):
    return page.get_by_label(label, exact=True)


def box(page):
    return page.locator("#conversation textarea:visible")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click(page, name):
    button(page, name).last.click()


def send(page, text):
    expect(button(page, "Send")).to_be_visible()
    box(page).fill(text)
    box(page).press("Enter")


def expect_messages(page, *questions):
    """Expects these to have been answered."""
    expect(page.locator("article.user .text:not(.waiting) > .verbatim")).to_have_text(list(questions))
    expect(button(page, "Send")).to_be_visible()


def say(page, text, *earlier):
    send(page, text)
    expect_messages(page, *earlier, text)


def answers(page):
    return page.locator("article.assistant .text")


def stop(page):
    click(page, "Stop")
    expect(page.locator("#status")).to_contain_text("stopped")


def listed(page):
    return page.locator('#chats [data-action="open"]')


def unfold_settings(page):
    page.get_by_text("Settings", exact=True).click()


def load(page, model=None):
    if model:
        field(page, "Another model").fill(str(model))
    click(page, "Load")


def restart(serve, address, *arguments, **options):
    assert serve(*arguments, port=urlsplit(address).port, **options) == address
