"""A server's name for its model, its default for thinking, and its log. Replicas must give the same."""

import pytest

from tests.conftest import ANSWER, THOUGHT
from tests.support.serving import HI, alone_and_in_replicas, serving

SECRET = "private"


@pytest.fixture(scope="module", params=alone_and_in_replicas(pytest.mark.slow))
def server(thinker_build, request):
    with serving(thinker_build, "--alias=wise", "--thinking-budget=2", *request.param, key=f"{SECRET}-key") as running:
        yield running


def test_the_alias_is_listed_and_no_name_is_needed(server, thinker_build):
    assert [each.id for each in server.client.models.list()] == [server.model] == ["wise"]
    for name in ({}, {"model": ""}, {"model": "thinker"}, {"model": str(thinker_build)}):
        response = server.http.post("/v1/completions", json={"prompt": ":", "max_tokens": -1, "temperature": 0, **name})
        assert (response.json()["model"], response.json()["choices"][0]["finish_reason"]) == ("wise", "stop")


def test_every_dialect_thinks_within_the_servers_budget_or_its_own(server):
    chat = server.chat(temperature=0, max_tokens=-1, logprobs=True, extra_body={"thinking_token_budget": 9}).choices[0]
    assert (chat.message.reasoning_content, chat.message.content) == (THOUGHT, ANSWER)
    assert "".join(each.token for each in chat.logprobs.content) == ANSWER
    short = THOUGHT.removesuffix("see")
    with server.claude.messages.stream(
        model="wise", messages=HI, max_tokens=99, extra_body={"temperature": 0}
    ) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == (short, ANSWER)
    response = server.client.responses.create(model="wise", input="hi", temperature=0)
    assert (response.output[0].content[0].text, response.output_text) == (short, ANSWER)
    reply = server.ollama.generate("wise", "hi", options={"temperature": 0})
    assert (reply.thinking, reply.response) == (short, ANSWER)
    assert server.claude.messages.count_tokens(model="wise", messages=HI).input_tokens == reply.prompt_eval_count


def test_each_request_is_logged_with_its_reason_and_without_its_text(server):
    said = [{"role": "user", "content": SECRET}]
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": f"#/{SECRET}"}}}
    before = len(server.requests_logged())
    tokens = server.chat(said, max_tokens=2, stream=False).usage.prompt_tokens
    for fields in [
        {"model": SECRET},
        {f"{SECRET} text": 1},
        {"logit_bias": {SECRET: 1}},
        {"mirostat": SECRET},
        {"response_format": schema},
    ]:
        server.post("chat/completions", **{"messages": said} | fields)
    server.post("messages", messages=[{"role": "user", "content": [{"type": SECRET}]}])
    server.http.get(f"/{SECRET}?key={SECRET}")
    server.http.get(f"/v1/models/{SECRET}")
    server.http.post("/api/chat", headers={"Authorization": f"Bearer {SECRET}"})
    chats = "POST /v1/chat/completions"
    assert server.requests_logged()[before:] == [
        (f"{chats} 200", f"wise {tokens} tokens in (0 cached), 2 out"),
        (f"{chats} 404", "There is no such model."),
        (f"{chats} 400", "Ingot does not support a part of a field."),
        (f"{chats} 400", "Bad value in logit_bias."),
        (f"{chats} 400", "Ingot does not support mirostat."),
        (f"{chats} 400", "response_format.json_schema.schema cannot be enforced"),
        ("POST /v1/messages 400", "Bad value in messages."),
        ("GET (unknown path) 404", "Not Found."),
        ("GET /v1/models/{name} 404", "There is no such model."),
        ("POST /api/chat 401", "The API key is missing or wrong."),
    ]
    assert SECRET not in server.whole_log()
