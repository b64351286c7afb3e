"""Picking, loading and building models, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from runtime.scheduler.sampling import Sampler
from tests.conftest import export, need_device
from tests.support import tiny
from tests.ui.web.actions import answers, click, expect_messages, load, pick, say, send


def recommend(checkpoint, **settings):
    tiny.edit_json(checkpoint / "generation_config.json", do_sample=True, **settings)


@pytest.fixture
def sampled_with(monkeypatch):
    """The sampling settings of each reply."""
    found, start = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda *given: found.append(given[1]) or start(*given))
    return found


def test_picking_building_and_removing(serve, parrot, parrot_build, artifacts, open_page, tmp_path):
    """In a cache of its own, which starts with the compiled parts of the shared one."""
    export(parrot, "--quantization=int8")
    for part in ("mlir", "vmfb"):
        shutil.copytree(artifacts / part, tmp_path / "cache" / part, ignore=shutil.ignore_patterns("*.partial-*"))
    page = open_page(serve(parrot, {"artifacts": tmp_path / "cache"}))
    pick(page, "Quantization", "int8")
    send(page, "one")
    expect(page.locator("#status progress")).to_be_visible()
    expect(answers(page)).to_have_count(1, timeout=120_000)
    expect_messages(page, "one")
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
    expect(rows).to_have_count(2, timeout=120_000)
    rows.filter(has_text="int8").get_by_role("button", name="Remove").click()
    expect(rows).to_have_text([re.compile("int4")])
    assert [path.name for path in (tmp_path / "cache/builds").iterdir()] == [parrot_build.name]

    rows.get_by_role("button", name="Chat").click()
    expect(page.get_by_label("Quantization")).to_have_value("auto")
    say(page, "two", "one")
    expect(page.locator("#label")).to_contain_text("(int4 mix, cpu")


def test_the_tenant_answers_however_its_base_is_picked(serve, open_page, parrot, parrot_build, parrots):
    build = export(parrot, "--tenants=4")
    page = open_page(serve(parrot, {"tenants": 4}, tenant="short", deltas=parrots))
    load(page, f"{parrot}/")
    say(page, "one")
    for name in (build.name, parrot_build.name):
        page.get_by_role("tab", name="Builds").click()
        page.locator(f'#builds button[name="chat"][value="{name}"]').click()
        expect(page.get_by_label("Model", exact=True)).to_have_value(name)
        send(page, "two")
        expect_messages(page, "one", "two")
    expect(page.locator("#status")).to_contain_text("no room for the tenants, so short cannot answer")
    expect(answers(page)).to_have_text(["Yes!", "Yes!"])


def test_a_build_shows_its_own_device(serve, parrot_build, open_page):
    need_device("vulkan")
    page = open_page(serve(parrot_build))
    page.get_by_label("Device").click()
    page.get_by_role("option", name=re.compile("vulkan")).first.click()
    expect(page.get_by_text("This build runs on cpu")).to_be_visible()
    expect(page.get_by_label("Device")).to_have_value("cpu")


def test_load_follows_the_checkpoint_and_settings_follow_the_model(serve, parrot, open_page, tmp_path, sampled_with):
    model = shutil.copytree(parrot, tmp_path / "model")
    recommend(model, temperature=0.62, top_k=300, top_p=0.8)
    page = open_page(serve(model))
    page.get_by_role("button", name="Settings").click()
    sliders = [page.get_by_label(f"number input for {each}") for each in ("Temperature", "Top-k", "Top-p")]

    def expect_settings(*values):
        count = len(sampled_with)
        send(page, f"question {count}")
        expect(page.get_by_test_id("user").last).to_contain_text(f"question {count}")
        for slider, value in zip(sliders, values, strict=True):
            expect(slider).to_have_value(str(value))
        assert sampled_with[-1][:3] == values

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
