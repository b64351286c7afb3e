"""The Compare tab, in a browser."""

import re

from playwright.sync_api import expect

from runtime import Speculation
from tests.conftest import export
from tests.ui.web.actions import click, restart


def test_tenants_answer_side_by_side(serve, open_page, stutter, parrot, parrots):
    deltas = {"short": parrots["short"], "<b>long</b>": parrots["long"]}
    page = open_page(address := serve(build := export(parrot, "--tenants=4"), deltas=deltas))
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

    page.get_by_label("Temperature for all").fill("9000")
    click(page, "Compare")
    expect(page.locator("#answers")).to_contain_text("“Temperature for all” is 9000")
    restart(serve, address, build, deltas=deltas)
    page.reload()
    expect(texts).to_contain_text(["<script>", "Yes!", "Well<i>, if I must"])
    expect(prompt).to_have_value("hi")
    expect(page.get_by_label("The base")).to_be_checked()
    expect(page.get_by_label("Temperature for all")).to_have_value("9000")


def test_answers_of_the_same_steps_have_the_same_speed(serve, open_page, stutter, parrot, parrots):
    page = open_page(serve(export(parrot, "--tenants=4"), deltas=parrots, speculation=Speculation(method="off")))
    page.get_by_role("tab", name="Compare").click()
    page.get_by_label("Longest answer").fill("6")
    page.get_by_placeholder("Ask them all").fill("hi")
    click(page, "Compare")
    notes = page.locator("#answers section .note")
    expect(notes).to_contain_text(["(6 written), cut off at the token limit, temperature 0.7, top-p 0.95"] * 2)
    expect(page.get_by_label("Temperature for all")).to_have_attribute("placeholder", "Each one's own: 0.7")
    speeds = [float(re.search(r"decode (\S+)", each)[1].replace(",", "")) for each in notes.all_inner_texts()]
    assert max(speeds) < 10  # Each step sleeps for a fifth of a second.
