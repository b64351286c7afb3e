"""Chatting, in Chromium."""

import re
import threading

import pytest
from playwright.sync_api import expect

from runtime import Engine, Speculation
from runtime.scheduler.sampling import Sampler
from tests.conftest import ANSWER, MARKUP, PARROT_TEXT
from tests.ui.web.actions import answers, box, click, command, expect_messages, frames_held, pick, save, say, send, stop


@pytest.mark.download
def test_the_command_on_a_real_model(open_page):
    with command("smollm2_135m", "--calibration=none", "--window=96", "--no-browser") as address:
        first, second = pages = open_page(address), open_page(address)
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


def test_text_stays_text(serve, parrot_build, open_page):
    page = open_page(serve(parrot_build))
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


def test_drafted_tokens_can_be_tinted(serve, parrot_build, open_page):
    """The second reply is copied from the first."""
    page = open_page(serve(parrot_build, speculation=Speculation(total_token=4)))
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


def test_stop_resend_retry_edit_and_clear(serve, parrot_build, open_page, stutter, chats):
    page = open_page(serve(parrot_build, window=64))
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


def test_two_browsers_stream_at_once_and_a_third_waits_for_room(serve, parrot_build, open_page, stutter):
    address = serve(parrot_build, window=64, cache_slots=140)
    pages, texts = [open_page(address) for _ in range(3)], [letter * 64 for letter in "XYZ"]  # Each fills its window.
    for page, text in zip(pages, texts, strict=True):
        send(page, text)
        expect(page.locator("#status")).to_contain_text("Waiting for" if page is pages[2] else "decode")
    pages[0].close()
    expect(answers(pages[2])).to_contain_text("ababab")
    expect(pages[1].locator(".stop-button")).to_be_visible()
    for page, text in zip(pages[1:], texts[1:], strict=True):
        stop(page)
        expect_messages(page, text)


def test_a_refused_message_is_not_lost(serve, parrot_build, open_page):
    page = open_page(serve(parrot_build, window=None))
    for text, advice in [("x" * 600, "tokens, but the model holds 512"), (" ", "empty")]:
        send(page, text)
        expect(page.locator("#status")).to_contain_text(advice)
        expect(box(page)).to_have_value(text)
    expect(page.get_by_test_id("user")).to_have_count(0)


def test_new_chat_during_a_reply_clears_the_page(serve, parrot_build, open_page, stutter):
    page = open_page(serve(parrot_build))
    for _ in range(3):
        send(page, "erased")
        expect(answers(page)).to_contain_text("abab")
        click(page, "New chat")
        expect(page.locator(".gauge")).to_contain_text("cache 0 of")
        page.wait_for_timeout(700)  # The reply's own event has ended by then.
        expect_messages(page)
        assert "erased" not in page.evaluate("sessionStorage.getItem('ingot-chat')")


def test_a_thought_is_folded_and_stays_open_while_it_grows(serve, thinker_build, open_page, chats, monkeypatch):
    page, more, draw = open_page(serve(thinker_build)), threading.Event(), Sampler.sample
    word = Engine(thinker_build).prompts.tokenizer.token_to_id(" me <b>")

    def ponder(sampler, logits):
        token = draw(sampler, logits)
        return word if token == word + 1 and not more.wait(0.05) else token

    monkeypatch.setattr(Sampler, "sample", ponder)
    send(page, "one")
    thought = page.locator("details.thought")
    expect(thought.locator("summary")).to_contain_text("Thinking")
    expect(thought.locator("div")).to_be_hidden()
    thought.locator("summary").click(force=True)
    expect(thought.locator("div")).to_contain_text(thought.locator("div").text_content() + " me <b>" * 9)
    more.set()
    expect(answers(page).locator("p")).to_have_text(ANSWER)
    expect(thought.locator("div")).to_be_visible()
    thought.locator("summary").press("Enter")
    expect(thought.locator("div")).to_be_hidden()
    assert save(page, chats, "wise").turns == [("one", ANSWER)]

    page.reload()
    expect(thought.locator("summary")).to_contain_text("Thought for")
    page.get_by_role("button", name="Settings").click()
    pick(page, "Thinking", "Off")
    page.get_by_label("Longest reply").fill("3")
    say(page, "two", "one")
    expect(thought).to_have_count(1)
