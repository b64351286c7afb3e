"""Chatting, in a browser."""

import re
import threading

import pytest
from playwright.sync_api import expect

from runtime import Engine, Speculation
from runtime.scheduler.sampling import Sampler
from tests.conftest import ANSWER, MARKUP, PARROT_TEXT, export
from tests.support.clustering import wait_until
from tests.ui.web.actions import (
    answers,
    box,
    button,
    click,
    command,
    expect_messages,
    field,
    listed,
    load,
    restart,
    say,
    send,
    stop,
    unfold_settings,
)
from ui.chat import saved


@pytest.mark.download
def test_the_command_on_a_real_model(open_page):
    with command("smollm2_135m", "--calibration=none", "--window=96", "--no-browser") as address:
        first, second = pages = open_page(address), open_page(address)
        for page in pages:
            unfold_settings(page)
            field(page, "Temperature").fill("0")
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
        expect(second.locator("article.user").first.locator(".tools")).to_contain_text("evicted")
        expect(first.locator(".gauge")).not_to_contain_text("evicted")
        send(first, endless)  # Ctrl-C must not wait for this.
        expect(button(first, "Stop")).to_be_visible()


def test_text_stays_text(serve, parrot_build, open_page):
    page = open_page(serve(parrot_build))
    say(page, MARKUP)
    expect(answers(page)).to_contain_text('abc<END>d🦙鬱<img src="x" onerror="document.title=1"><script>document')
    expect(answers(page).locator("em")).to_have_text("c")
    expect(page.locator("#status")).to_contain_text(re.compile(r"prefill [\d,]+ tokens/s.*decode [\d,.]+ tokens/s"))
    if page.context.browser.browser_type.name == "chromium":  # Firefox lets no test read the clipboard.
        click(page, "Copy")
        assert page.evaluate("navigator.clipboard.readText()") == PARROT_TEXT
    load(page, MARKUP)
    expect(page.locator("#status")).to_contain_text("<script>")
    assert page.locator("article, #status, #chats, #model, #notices").locator("img, b, script").count() == 0
    assert page.title() == "Ingot"


def test_drafted_tokens_can_be_tinted(serve, parrot_build, open_page):
    """The second reply is copied from the first."""
    page = open_page(serve(parrot_build, speculation=Speculation(total_token=4)))
    say(page, "hi")
    say(page, "again", "hi")
    expect(page.locator("#status")).to_contain_text(re.compile(r"[23]\.\d\d tokens per step"))
    assert page.locator("#chat mark").count() == 0
    unfold_settings(page)
    page.get_by_label("Tint drafted tokens").check()
    expect(answers(page).last.locator("mark").first).to_be_visible()
    assert answers(page).last.text_content() == PARROT_TEXT
    assert page.locator("article").locator("img, b, script").count() == 0
    page.get_by_label("Tint drafted tokens").uncheck()
    expect(page.locator("#chat mark")).to_have_count(0)


def test_stop_resend_retry_and_edit_beside_a_draft(serve, parrot_build, open_page, stutter, chats):
    page = open_page(address := serve(parrot_build, window=64))
    send(page, "one")
    expect(answers(page)).to_contain_text("ababab")
    box(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("still answering")
    stop(page)
    stopped = answers(page).inner_text().strip()
    stutter.clear()
    say(page, "你好 🦙", "one")
    assert saved.read(chats / "one.json").turns == [("one", stopped), ("你好 🦙", PARROT_TEXT)]
    unfold_settings(page)
    page.get_by_label("Longest reply").fill("2")
    click(page, "Retry")
    expect(answers(page)).to_have_text([stopped, "abc<E"])
    box(page).fill("my draft")
    button(page, "Edit").first.click()
    expect(box(page)).to_have_value("one")
    expect(page.locator(".to-be-replaced")).to_have_count(4)
    box(page).fill("uno")
    page.answer = None
    click(page, "Edit")
    assert page.asked == ["Discard your changes to the message that you are editing?"]
    restart(serve, address, parrot_build, window=64)
    page.reload()
    expect(box(page)).to_have_value("uno")
    box(page).press("Enter")
    page.keyboard.type(", and more")
    expect_messages(page, "uno")
    expect(box(page)).to_have_value("my draft, and more")
    click(page, "Edit")
    expect(box(page)).to_have_value("uno")
    click(page, "Cancel")
    expect(box(page)).to_have_value("my draft, and more")
    say(page, "dos", "uno")


def test_two_browsers_stream_at_once_and_a_third_waits_for_room(serve, parrot_build, open_page, stutter):
    address = serve(parrot_build, window=64, cache_slots=140, speculation=Speculation(method="off"))
    pages, texts = [open_page(address) for _ in range(3)], [letter * 64 for letter in "XYZ"]  # Each fills its window.
    for page, text in zip(pages, texts, strict=True):
        send(page, text)
        expect(page.locator("#status")).to_contain_text("Waiting for" if page is pages[2] else "decode")
    stop(pages[0])
    expect(answers(pages[2])).to_contain_text("ababab")
    expect(button(pages[1], "Stop")).to_be_visible()
    for page, text in zip(pages[1:], texts[1:], strict=True):
        stop(page)
        expect_messages(page, text)


def test_a_refused_message_is_not_lost_and_its_error_has_the_pages_words(serve, parrot_build, open_page):
    page = open_page(serve(parrot_build, window=None))
    unfold_settings(page)
    for label, value, text, advice in [
        ("Seed", "", "x" * 600, "tokens, but the model holds 512. Shorten it, or start a new chat."),
        ("Seed", "", " ", "The message is empty"),
        ("Top-p", "3", "hi", "“Top-p” is 3, but must be"),
        ("Longest reply", "-4", "hi", "“Longest reply” is -4"),
        ("Temperature", "warm", "hi", "“Temperature” is 'warm', which is no number"),
    ]:
        field(page, label).fill(value)
        send(page, text)
        expect(page.locator("#status .error")).to_contain_text(advice)
        expect(page.locator("#status .error")).not_to_contain_text(re.compile("--|_"))
        expect(box(page)).to_have_value(text)
        field(page, label).fill("")
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_goes_on_through_a_reload_and_behind_a_new_chat(serve, parrot_build, open_page, stutter, chats):
    page = open_page(serve(parrot_build))
    send(page, "first")
    expect(answers(page)).to_contain_text("abab")
    page.reload()
    expect(button(page, "Stop")).to_be_visible()
    expect(page.locator(".gauge")).to_contain_text(re.compile(r"cache [1-9]\d* of"))
    click(page, "New chat")
    expect(page.locator(".gauge")).to_contain_text("cache 0 of")
    expect_messages(page)
    length = len(saved.read(chats / "first.json").turns[0][1])
    wait_until(lambda: len(saved.read(chats / "first.json").turns[0][1]) > length)
    stutter.clear()
    listed(page).click()
    expect_messages(page, "first")
    gauge = page.locator(".gauge").inner_text()
    page.reload()
    expect(page.locator(".gauge")).to_have_text(gauge)


def test_a_file_is_attached_however_it_was_saved(serve, parrot_build, open_page, chats):
    page = open_page(serve(parrot_build))

    def attach(name, data):
        page.locator("#file").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})

    attach("photo.png", b"\x89PNG\0\xff")
    expect(page.locator("#notice")).to_contain_text("photo.png is not UTF-8 text")
    for count, (name, encoding) in enumerate([("gone.txt", "utf-8"), ("<b>.txt", "utf-16"), ("c.md", "utf-8-sig")], 1):
        attach(name, "é <i>\r\nend".encode(encoding))
        expect(page.locator(".chip")).to_have_count(count)
    click(page, "Remove gone.txt")
    page.reload()
    expect(page.locator(".chip bdi")).to_have_text(["<b>.txt, 9 characters", "c.md, 9 characters"])
    say(page, "Sum up")
    expect(page.locator(".chip")).to_have_count(0)
    expect(page.locator("article.user .file .verbatim")).to_have_text(["é <i>\nend"] * 2)
    files = "".join(f'<file name="{name}">\né <i>\nend\n</file>\n\n' for name in ("&lt;b&gt;.txt", "c.md"))
    assert saved.read(chats / "Sum up.json").turns == [(f"{files}Sum up", PARROT_TEXT)]


def test_right_to_left_text_starts_on_the_right(serve, parrot_build, open_page, chats):
    hebrew = "שלום Ingot עולם!"
    saved.write(saved.SavedChat(None, [(f"Hello\n{hebrew}", f"Hello\n\n{hebrew}\n\n- {hebrew}")]), chats / "rtl.json")
    page = open_page(serve(parrot_build))
    listed(page).click()
    place = """(element, word) => {
        const range = document.createRange(), text = element.firstChild, at = text.data.indexOf(word);
        range.setStart(text, at), range.setEnd(text, at + word.length);
        return range.getBoundingClientRect().x;
    }"""
    for element in (page.locator(".user .verbatim"), answers(page).locator("p").last, answers(page).locator("li")):
        places = [element.evaluate(place, word) for word in ("שלום", "Ingot", "עולם", "!")]
        assert places == sorted(places, reverse=True)
    box(page).fill(hebrew)
    assert box(page).evaluate("element => getComputedStyle(element).direction") == "rtl"


def test_every_control_is_within_a_phones_width(serve, parrot, parrots, open_page):
    page = open_page(serve(export(parrot, "--tenants=4"), deltas=parrots))
    page.set_viewport_size({"width": 320, "height": 600})
    say(page, "w" * 200)
    unfold_settings(page)
    hidden = """() => [...document.querySelectorAll('.ingot :is(button, input, select, textarea, summary), [role=tab]')]
        .filter(each => each.checkVisibility({visibilityProperty: true}) && !each.closest('[aria-hidden=true]'))
        .filter(each => {
            each.scrollIntoView({block: 'center'});
            const {left, right, top, bottom} = each.getBoundingClientRect();
            const found = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
            return scrollX || left < 0 || right > innerWidth || !each.contains(found);
        }).map(each => each.outerHTML.slice(0, 100))"""
    for tab, control in [("Chat", "Load"), ("Compare", "Compare"), ("Builds", "Remove")]:
        page.get_by_role("tab", name=tab).click()
        expect(button(page, control).first).to_be_visible()
        assert page.evaluate(hidden) == []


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
    thought.locator("summary").click()
    expect(thought.locator("div")).to_contain_text(thought.locator("div").text_content() + " me <b>" * 9)
    more.set()
    expect(answers(page).locator("p")).to_have_text(ANSWER)
    expect(thought.locator("div")).to_be_visible()
    thought.locator("summary").click()
    expect(thought.locator("div")).to_be_hidden()
    expect_messages(page, "one")
    assert saved.read(chats / "one.json").turns == [("one", ANSWER)]

    page.reload()
    expect(thought.locator("summary")).to_contain_text("Thought for")
    unfold_settings(page)
    field(page, "Thinking").select_option("Off")
    page.get_by_label("Longest reply").fill("3")
    say(page, "two", "one")
    expect(thought).to_have_count(1)
