"""Chats are kept as they go, in a browser."""

import json

from playwright.sync_api import expect

from tests.conftest import PARROT_TEXT
from tests.support.clustering import wait_until
from tests.ui.terminal.test_shell import VERSION_1
from tests.ui.web.actions import answers, box, click, expect_messages, field, listed, restart, say, unfold_settings
from ui.chat import saved


def test_a_chat_its_draft_and_its_settings_outlast_a_reload_and_the_server(serve, parrot_build, open_page, chats):
    page = open_page(address := serve(parrot_build))
    unfold_settings(page)
    field(page, "System prompt").fill("Be brief.")
    field(page, "Top-k").fill("7")
    say(page, "one")
    for draft in ("unsent", "unsent still"):
        box(page).fill(draft)
        page.reload()  # Before the server has it.
        expect_messages(page, "one")
        expect(box(page)).to_have_value(draft)
    serve.stop()
    expect(page.locator("#offline")).to_contain_text("not running")
    box(page).fill("two")
    restart(serve, address, parrot_build)
    expect(page.locator("#offline")).to_be_hidden()
    box(page).press("Enter")
    expect_messages(page, "one", "two")
    page.reload()
    unfold_settings(page)
    expect(field(page, "Top-k")).to_have_value("7")
    expect(field(page, "System prompt")).to_have_value("Be brief.")
    chat = saved.read(chats / "one.json")
    assert (saved.names(), chat.system, chat.turns) == (
        ["one"],
        "Be brief.",
        [("one", PARROT_TEXT), ("two", PARROT_TEXT)],
    )


def test_the_list_opens_searches_renames_and_deletes(serve, parrot_build, open_page, chats):
    chats.mkdir()
    (chats / "old.json").write_text(VERSION_1, encoding="utf-8")
    (chats / "broken.json").write_text("{")
    page, other = (open_page(address) for address in [serve(parrot_build)] * 2)
    say(page, "A needle?")
    click(page, "New chat")
    expect_messages(page)
    box(page).fill("only a draft")
    click(page, "old")
    expect_messages(page, "你好 🦙")
    expect(answers(page)).to_have_text("Hello.")
    click(page, "broken")
    expect(page.locator("#notice")).to_contain_text("is not a saved chat")
    click(page, "Draft")
    expect(box(page)).to_have_value("only a draft")
    assert (chats / "old.json").read_text(encoding="utf-8") == VERSION_1
    box(page).press("Enter")
    expect(listed(page).first).to_have_text("only a draft")
    for words, found in [("你好", ["old"]), ("NEEDLE bold", ["A needle"]), ("absent", [])]:
        field(page, "Search chats").fill(words)
        expect(listed(page)).to_have_text(found)
    field(page, "Search chats").fill("")

    click(other, "A needle")
    expect_messages(other, "A needle?")
    page.answer = "old"
    click(page, "Rename A needle")
    expect(page.locator("#notice")).to_contain_text("Another chat is named “old”")
    page.answer = "../鬱 & co"
    click(page, "Rename A needle")
    expect(listed(page)).to_contain_text(["鬱 & co"])
    say(other, "more", "A needle?")
    assert len(saved.read(chats / "鬱 & co.json").turns) == 2
    click(page, "Delete 鬱 & co")
    expect_messages(other)
    page.answer = None
    click(page, "Delete old")
    expect(listed(page)).to_have_count(3)
    assert sorted(saved.names()) == ["broken", "old", "only a draft"]


def test_a_temporary_chat_is_never_written_nor_dropped_without_a_question(serve, parrot_build, open_page, chats):
    page = open_page(address := serve(parrot_build))
    box(page).fill("secret")
    expect(listed(page)).to_have_text("Draft")
    page.get_by_role("switch").check()
    box(page).press("Enter")
    expect_messages(page, "secret")
    page.answer = None
    click(page, "New chat")
    page.reload()
    expect_messages(page, "secret")
    box(page).fill("more")
    assert (saved.names(), page.asked) == ([], ["This chat is temporary. Discard it?"])
    restart(serve, address, parrot_build)
    expect(page.locator("#notice")).to_contain_text("The temporary chat ended")
    box(page).press("Enter")
    expect_messages(page, "more")
    assert saved.names() == []
    page.get_by_role("switch").uncheck()
    expect(listed(page)).to_have_text("more")


def test_a_long_chat_shows_its_last_turns_and_sending_scrolls_to_its_end(serve, parrot_build, open_page, chats):
    questions = [f"question {number}" for number in range(40)]
    saved.write(saved.SavedChat(" Exact.\n", [(each, "# Yes") for each in questions]), chats / "long.json")
    page = open_page(serve(parrot_build, window=64))
    click(page, "long")
    expect_messages(page, *questions[10:])
    click(page, "Show earlier turns (10)")
    expect_messages(page, *questions)
    expect(answers(page).last).not_to_be_in_viewport()
    say(page, "more", *questions)
    expect(answers(page).last).to_be_in_viewport()
    reopened = saved.read(chats / "long.json")
    assert (reopened.system, len(reopened.turns)) == (" Exact.\n", 41)


def test_what_another_program_saves_is_followed_and_never_overwritten(serve, parrot_build, open_page, chats, stutter):
    def add_turn(text):
        fields = json.loads(file.read_text(encoding="utf-8"))
        fields["messages"] += [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]
        with saved.file_lock(chats):
            file.write_text(json.dumps(fields))

    file = saved.write(saved.SavedChat(None, [("start", "Yes")]), chats / "trip.json")
    page = open_page(serve(parrot_build))
    click(page, "trip")
    expect_messages(page, "start")
    add_turn("theirs")
    expect_messages(page, "start", "theirs")
    box(page).fill("ours")
    box(page).press("Enter")
    wait_until(lambda: len(saved.read(file).turns) == 3)
    add_turn("theirs again")
    expect(page.locator("#status")).to_contain_text("“trip” has been changed from elsewhere, so both are kept")
    assert [saved.read(chats / f"{name}.json").turns[-1][0] for name in ("trip", "trip (2)")] == [
        "theirs again",
        "ours",
    ]


def test_a_chat_that_cannot_be_saved_says_so_until_it_is(serve, parrot_build, open_page, chats):
    chats.touch()
    page = open_page(serve(parrot_build))
    say(page, "one")
    expect(page.locator("#status")).to_contain_text("This chat is not saved")
    chats.unlink()
    expect(listed(page)).to_have_text("one")
    expect(page.locator("#status")).not_to_contain_text("not saved")
