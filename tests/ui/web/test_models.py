"""Picking, loading and building models, in a browser."""

import re
import shutil
import threading
import weakref

import pytest
from playwright.sync_api import expect

from runtime import Engine, IngotError
from runtime.scheduler.sampling import Sampler
from runtime.system.child import Progress
from tests.conftest import export, need_device
from tests.support import tiny
from tests.ui.web.actions import (
    answers,
    box,
    click,
    expect_messages,
    field,
    load,
    restart,
    say,
    send,
    unfold_settings,
)
from ui.chat import models
from ui.web import actions


def recommend(checkpoint, **settings):
    tiny.edit_json(checkpoint / "generation_config.json", do_sample=True, **settings)


@pytest.fixture
def sampled_with(monkeypatch):
    """The sampling settings of each reply."""
    found, start = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda *given: found.append(given[1]) or start(*given))
    return found


@pytest.fixture
def int8_build(parrot):
    return export(parrot, "--quantization=int8")


def test_picking_building_and_removing(serve, parrot, parrot_build, int8_build, own_cache, open_page):
    page = open_page(serve(parrot))
    field(page, "Quantization").select_option("int8")
    send(page, "one")
    expect(page.locator("#jobs progress")).to_be_visible()
    page.reload()
    expect(answers(page)).to_have_count(1, timeout=120_000)
    expect_messages(page, "one")
    expect(page.locator("#label")).to_contain_text("(int8, cpu")

    page.get_by_role("tab", name="Builds").click()
    rows, told = page.locator("#builds tbody tr"), page.locator("#jobs")
    expect(rows).to_have_text([re.compile(rf"{parrot.name}:int8.*int8\s*cpu.*MB\s*current")])
    page.get_by_label("Model to build").fill(str(parrot))
    page.get_by_label("Target").fill("z80")
    click(page, "Build")
    expect(told).to_contain_text("There is no cpu target 'z80'. Give “Target” one of")
    expect(told).not_to_contain_text("--")
    page.get_by_label("Target").fill("")
    click(page, "Build")
    expect(rows).to_have_count(2, timeout=120_000)
    expect(told).to_contain_text("Built")
    rows.filter(has_text="int8").get_by_role("button", name="Remove").click()
    expect(rows).to_have_text([re.compile("int4")])
    assert [path.name for path in (own_cache / "builds").iterdir()] == [parrot_build.name]

    rows.get_by_role("button", name="Chat").click()
    expect(field(page, "Quantization")).to_have_value("auto")
    say(page, "two", "one")
    expect(page.locator("#label")).to_contain_text("(int4 mix, cpu")
    in_use = page.locator('#model optgroup[label="In use"] option')
    expect(in_use).to_have_text(re.compile(rf"^{parrot.name} · \d\.\d MB, fits$"))
    expect(page.locator('#model option[value="qwen3.5_122b_a10b"]')).to_contain_text("about 74.7 GB")


def test_a_build_shows_in_every_tab_until_it_is_cancelled_or_ingot_ends(serve, parrot_build, open_page, monkeypatch):
    ended = threading.Semaphore(0)

    def endless(*_, watch, **__):
        try:
            while not threading.Event().wait(0.02):
                watch(Progress("Packing", 0.5))
        finally:
            ended.release()

    monkeypatch.setattr(actions, "export", endless)
    monkeypatch.setattr(models.devices, "choose", endless)
    address = serve(parrot_build)
    page, other = open_page(address), open_page(address)
    say(page, "one")
    field(page, "Model").select_option("smollm2_1.7b")
    send(page, "waits")
    expect(other.locator("#jobs")).to_contain_text("Building smollm2_1.7b")
    click(other, "Cancel the build")
    expect(page.locator("#jobs")).to_contain_text("The build of smollm2_1.7b was cancelled")
    expect(box(page)).to_have_value("waits")
    assert ended.acquire(timeout=20)

    other.get_by_role("tab", name="Builds").click()
    field(other, "Model to build").fill("gemma3_1b")
    click(other, "Build")
    other.reload()
    for each in (page, other):
        expect(each.locator("#jobs progress")).to_have_attribute("value", "0.500")
    assert not ended.acquire(blocking=False)
    field(page, "Model").select_option("gemma3_4b")
    expect(page.locator("body")).to_have_class(re.compile("is-picked"))
    serve.stop()
    assert ended.acquire(blocking=False)
    expect(page.locator("#jobs progress")).to_be_hidden()
    restart(serve, address, parrot_build)
    expect(page.locator("#notice")).to_contain_text("A build stopped when Ingot did")
    expect(page.locator("#jobs")).to_be_empty()
    page.reload()
    expect(field(page, "Model")).to_have_value("gemma3_4b")


@pytest.mark.parametrize("fits_beside", [True, False])
def test_a_load_that_fails_leaves_the_working_model(
    serve, parrot_build, llama_build, open_page, monkeypatch, fits_beside
):
    engines = weakref.WeakSet()

    def engine(folder, **options):
        if folder == llama_build:
            raise IngotError(f"It failed beside {len(engines)} other. Lower --cache-slots.")
        engines.add(made := Engine(folder, **options))
        return made

    monkeypatch.setattr(models, "Engine", engine)
    monkeypatch.setattr(models, "_SHARED_MEMORY", fits_beside)
    page, other = (open_page(address) for address in [serve(parrot_build)] * 2)
    say(page, "one")
    say(other, "theirs")
    for model, cause in [
        (llama_build, f"beside {fits_beside:d} other. The terminal"),
        ("./absent", "no folder ./absent"),
    ]:
        load(page, model)
        expect(page.locator("#status .error")).to_contain_text(cause)
        expect(page.locator("#label")).to_contain_text("Loaded: parrot")
        expect(field(page, "Model")).to_have_value(str(parrot_build))
    say(page, "two", "one")
    say(other, "again", "theirs")


def test_the_tenant_answers_however_its_base_is_picked(serve, open_page, parrot, parrot_build, parrots):
    build = export(parrot, "--tenants=4")
    page = open_page(serve(parrot, {"tenants": 4}, tenant="short", deltas=parrots))
    load(page, f"{parrot}/")
    expect(page.locator("#label")).to_contain_text("Loaded: short on")
    say(page, "one")
    for name in (build.name, parrot_build.name):
        field(page, "Another model").fill(name)
        send(page, "two")
        expect_messages(page, "one", "two")
    expect(page.locator("#status")).to_contain_text("no room for the tenants, so short cannot answer")
    expect(answers(page)).to_have_text(["Yes!", "Yes!"])


def test_a_build_shows_its_own_device(serve, parrot_build, open_page):
    need_device("vulkan")
    page = open_page(serve(parrot_build))
    field(page, "Device").select_option("vulkan://0")
    expect(page.get_by_text("This build runs on cpu")).to_be_visible()
    expect(page.get_by_label("Device")).to_have_value("cpu")


def test_load_follows_the_checkpoint_and_settings_follow_the_model(serve, parrot, open_page, tmp_path, sampled_with):
    model = shutil.copytree(parrot, tmp_path / "model")
    recommend(model, temperature=0.62, top_k=300, top_p=0.8)
    page = open_page(serve(model))
    unfold_settings(page)
    sliders = [field(page, each) for each in ("Temperature", "Top-k", "Top-p")]

    def expect_settings(*values):
        count = len(sampled_with)
        send(page, f"question {count}")
        expect(page.locator("article.user:has(button)").last).to_contain_text(f"question {count}")
        for slider, value in zip(sliders, values, strict=True):
            expect(slider).to_have_js_property("value" if slider.input_value() else "placeholder", str(value))
        assert sampled_with[-1][:3] == values

    expect_settings(0.62, 300, 0.8)
    sliders[2].fill("0.5")
    tiny.save_parrot(model, ["Retrained"])
    recommend(model, temperature=0.3, top_k=7, top_p=0.9)
    export(model)
    load(page)
    expect(field(page, "Temperature slider")).to_have_value("0.3")
    expect_settings(0.3, 7, 0.5)
    expect(answers(page).last).to_have_text("Retrained")
    page.reload()
    unfold_settings(page)
    expect_settings(0.3, 7, 0.5)
    click(page, "Use the model's sampling")
    expect_settings(0.3, 7, 0.9)
