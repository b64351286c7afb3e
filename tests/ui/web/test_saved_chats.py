"""Saving and opening chats, in Chromium."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.conftest import PARROT_TEXT
from tests.ui.web.actions import click, enter, expect_messages, open_chat, save, say
from ui.chat import saved


def test_a_chat_outlasts_a_reload_and_the_server_and_can_be_saved(serve, parrot_build, open_page, chats):
    page = open_page(address := serve(parrot_build))
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    say(page, "one")
    page.reload()
    expect_messages(page, "one")
    assert serve(parrot_build, port=urlsplit(address).port) == address
    say(page, "two", "one")
    page.reload()
    expect_messages(page, "one", "two")
    turns = [("one", PARROT_TEXT), ("two", PARROT_TEXT)]
    assert save(page, chats, "鬱 & co") == saved.SavedChat("Be brief.", turns, str(parrot_build))

    other = open_page(address)
    open_chat(other, "鬱 & co")
    expect_messages(other, "one", "two")
    say(other, "three", "one", "two")
    assert save(other, chats, "鬱 & co") == saved.SavedChat(
        "Be brief.", [*turns, ("three", PARROT_TEXT)], str(parrot_build)
    )
    click(other, "Delete")
    expect(other.locator("#saving")).to_contain_text("Deleted")
    assert list(chats.iterdir()) == []


def test_a_long_chat_shows_its_last_turns_and_keeps_them_all(serve, parrot_build, open_page, chats):
    questions = [f"question {number}" for number in range(40)]
    saved.write(saved.SavedChat("", [(each, "# Yes") for each in questions]), chats / "long.json")
    page = open_page(serve(parrot_build, window=64))
    open_chat(page, "long")
    expect_messages(page, *questions[10:])
    click(page, "Show earlier turns (10)")
    say(page, "more", *questions)
    reopened = save(page, chats, "long")
    assert (reopened.system, len(reopened.turns)) == ("", 41)


def test_two_tabs_save_one_chat_and_enter_takes_the_typed_name(serve, parrot_build, open_page, chats):
    for name in ("run-100", "run-1000"):
        saved.write(saved.SavedChat(" Exact.\n", [(name, "Yes")]), chats / f"{name}.json")
    address = serve(parrot_build)
    first, second = open_page(address), open_page(address)
    for page, text in [(first, "A"), (second, "B")]:
        enter(page, "Saved chat", "run-100")
        click(page, "Open")
        expect_messages(page, "run-100")
        say(page, text, "run-100")
    assert save(first, chats, "run-100").system == " Exact.\n"
    second.get_by_role("button", name="Settings").click()
    second.get_by_label("System prompt", exact=True).fill("Changed.")
    click(second, "Save")
    expect(second.locator("#saving")).to_contain_text("Saved as “run-100 (2)”. “run-100” has been changed")
    both = [saved.read(chats / f"{name}.json") for name in ("run-100", "run-100 (2)")]
    assert [(each.system, each.turns[-1][0]) for each in both] == [(" Exact.\n", "A"), ("Changed.", "B")]
    second.reload()
    expect_messages(second, "run-100", "B")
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
