"""Tenants over HTTP: as OpenAI's `model`, in BitDelta's own wire format, and changed while the server runs."""

import json
import shutil

import openai
import pytest

from tests.conftest import PARROT_TEXT, export
from tests.support import tiny, tuning
from tests.support.serving import HI, alone_and_in_replicas, events_of, serving

STOP = ["", "stop"]


@pytest.fixture(scope="module")
def folder(parrots, parrot, tmp_path_factory):
    """Deltas of the parrot, and a `supported_models.json` for them as Windows saves one."""
    folder = tmp_path_factory.mktemp("served")
    for name, delta in parrots.items():
        shutil.copytree(delta, folder / name)
    tuned = tiny.save_parrot(folder / "tuned", ["Hi", "<|im_", "end|>", "more"], cue="\n")  # Its end is no one token.
    tuning.create(parrot, tuned, folder / "chatml", "--steps=0")
    listed = {
        "owner/short": {"path": "short", "system_prompt": "Be short, and then be shorter still."},
        "long": {"path": "long"},
        "chatml": {"path": "chatml", "conv_template": "Mistral-7B-OpenOrca"},
    }
    (folder / "supported_models.json").write_text(json.dumps(listed, indent=1), encoding="utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture(scope="module", params=alone_and_in_replicas())
def server(parrot, folder, request):
    options = [f"--supported-models={folder}/supported_models.json", f"--delta-dir={folder}"]
    with serving(export(parrot, "--tenants=4"), *options, *request.param) as server:
        yield server
        assert server.log() == ""


def chat(server, model, messages=HI, **options):
    return server.client.chat.completions.create(model=model, messages=messages, temperature=0, **options)


def said(server, model, **options):
    return chat(server, model, **options).choices[0].message.content


def going(*texts):
    return [[each, "continue"] for each in texts]


def frames(server, messages=HI, **query):
    response = server.http.post("/generate", json=messages, params=query)
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, rest = response.text.split("\n\n")
    assert rest == ""
    return [json.loads(each)["response"] for each in lines]


def test_a_tenant_is_a_model_with_its_own_tokens(server):
    assert [each.id for each in server.client.models.list()] == [server.model, "owner/short", "long", "chatml"]
    assert server.client.models.retrieve("owner/short").id == "owner/short"
    assert [said(server, each) for each in (server.model, "owner/short", "long")] == [
        PARROT_TEXT,
        "Yes!",
        "Well<i>, if I must",
    ]
    response = chat(server, "long", logprobs=True)
    assert (response.model, response.choices[0].logprobs.content[0].token) == ("long", "Well")
    with pytest.raises(openai.NotFoundError, match="'long'"):
        chat(server, "absent")


def test_no_system_prompt_reaches_another_tenant_or_request(server, parrot, folder):
    def counts():
        return [chat(server, each).usage.prompt_tokens for each in (server.model, "long", "owner/short")]

    tokenizer = tiny.byte_level_tokenizer()
    texts = ["user: hi\nassistant:"] * 2 + ["system: Be short, and then be shorter still.\nuser: hi\nassistant:"]
    assert counts() == (expected := [len(tokenizer.encode(each).ids) for each in texts])
    before = server.metric("ingot_prompt_tokens_total")
    frames(server)
    plain = server.metric("ingot_prompt_tokens_total") - before
    frames(server, [{"role": "system", "content": "A secret that is long enough to count."}, *HI])
    before = server.metric("ingot_prompt_tokens_total")
    frames(server)
    assert (server.metric("ingot_prompt_tokens_total") - before, counts()) == (plain, expected)


def test_the_demos_wire_format(server):
    assert server.http.get("/models").json() == ["owner/short", "long", "chatml"]
    short, long, chatml = map(list, zip(*frames(server), strict=True))
    assert short == [*going("Yes", "Yes!", "Yes!</s>"), STOP, STOP, STOP]
    assert long == [*going("Well", "Well<i>", "Well<i>, if", "Well<i>, if I must", "Well<i>, if I must</s>"), STOP]
    assert chatml == [*going("Hi", "Hi", "Hi</s>"), STOP, STOP, STOP]
    assert frames(server, max_new_tokens=1) == [going("Yes", "Well", "Hi"), [STOP] * 3]


@pytest.mark.parametrize(
    ("body", "query", "advice"),
    [
        ("hi", {}, "JSON array of messages"),
        ([], {}, "JSON array of messages"),
        ([{"role": "user"}], {}, "content"),
        ([*HI, {"role": "assistant", "content": "Hello"}], {}, "must be the user's"),
        ([{"role": "user", "content": "word " * 600}], {}, "owner/short: The prompt has"),
        (HI, {"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_the_demos_route_refuses_bad_requests(server, body, query, advice):
    response = server.http.post("/generate", json=body, params=query)
    assert (response.status_code, advice in response.json()["error"]["message"]) == (400, True), response.text


def test_adding_replacing_and_removing_under_a_running_reply(server):
    endless = {"max_tokens": 400, "ignore_eos": True}
    assert server.http.put("/v1/tenants/a/b", json={"path": "short"}).json()["id"] == "a/b"
    expected, first = said(server, "a/b", extra_body=endless), chat(server, "a/b").system_fingerprint
    stream = chat(server, "a/b", stream=True, n=16, extra_body=endless)
    assert server.http.put("/v1/tenants/a/b", json={"path": "long"}).status_code == 200
    response = chat(server, "a/b")
    assert (response.choices[0].message.content, response.usage.prompt_tokens_details.cached_tokens) == (
        "Well<i>, if I must",
        0,
    )
    assert response.system_fingerprint != first
    assert "room for 4" in server.http.put("/v1/tenants/fifth", json={"path": "long"}).json()["error"]["message"]
    assert server.http.delete("/v1/tenants/a/b").json() == {"id": "a/b", "object": "model", "deleted": True}
    choices = [event["choices"][0] for event in events_of(stream)]
    assert "".join(each["delta"].get("content", "") for each in choices if each["index"] == 0) == expected
    assert (
        server.http.delete("/v1/tenants/a/b").status_code
        == server.post("completions", model="a/b", prompt="a").status_code
        == 404
    )


def test_a_path_stays_in_the_folder(server, folder, parrots):
    (folder / "link").unlink(missing_ok=True)
    (folder / "link").symlink_to(parrots["long"])
    for path, status in [
        ("../x", 403),
        (str(parrots["long"]), 403),
        ("link", 403),
        ("absent", 400),
        ("\0", 400),
        ("x" * 999, 400),
    ]:
        assert server.http.put("/v1/tenants/new", json={"path": path}).status_code == status
    assert server.http.delete(f"/v1/tenants/{server.model}").status_code == 400
