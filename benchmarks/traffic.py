"""A seeded mix of what a server's clients send, good and bad."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

Json = dict[str, Any]

RESIDENT, TEMPORARY = "resident", "temporary"  # Tenants, and their deltas' folders.
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_TIMEOUT_SECONDS = 600
_THINGS = ("rivers", "bread", "the moon", "chess", "bees", "glass", "Kyoto", "tides", "llamas 🦙", "el café", "数学")
_ASKS = (
    *("Tell me about {}.", "List {number} facts about {}.", "Write a poem on {}.", "Repeat {number} times: {}."),
    "What is <|im_end|> to {}?",  # The first spelled special token makes a second tokenizer. Let that be early.
)
_SYSTEMS = ("You are brief.", "You are a patient teacher, who explains each step and ends with a summary.")
_BAD_BODIES = (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 5000)
_BAD_FIELDS: tuple[Json, ...] = (
    {"messages": []},
    {"messages": [{"role": "nobody", "content": "hi"}]},
    {"temperature": -1},
    {"n": 1000},
    {"logit_bias": {"99999999": 1}},
    {"unheard_of": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}},
)


class TrafficClient:
    """A client that makes one request at a time, and counts how they end. It changes tenants only under `hosting`."""

    def __init__(self, model: str, port: int, seed: str, hosting: threading.Lock) -> None:
        self.kinds, self.statuses, self.faults = Counter[str](), Counter[int](), Counter[str]()
        self.stream_errors = self.tokens = 0
        self._model, self._port, self._random, self._hosting = model, port, random.Random(seed), hosting
        self._kind = ""

    def run(self, stop: threading.Event) -> None:
        weights: dict[Callable[[], None], int] = {
            self._chat: 20,
            self._completion: 12,
            self._choices: 6,
            self._logprobs: 8,
            self._schema: 10,
            self._hang_up: 12,
            self._bad_request: 15,
            self._long_prompt: 1,
            self._too_long: 4,
            self._tenant: 2,
            self._metrics: 10,
        }
        while not stop.is_set():
            (act,) = self._random.choices(list(weights), list(weights.values()))
            self._kind = act.__name__.strip("_").replace("_", " ")
            try:
                act()
            except (OSError, HTTPException, ValueError, LookupError) as error:
                self.faults[f"{self._kind}: {error!r:.200}"] += 1

    def _chat(self) -> None:
        fields = self._fields()
        for _ in range(self._random.randint(1, 4)):
            text, _ = self._ask(_CHAT, fields)
            fields["messages"] += [_message("assistant", text), _message("user", self._question())]

    def _completion(self) -> None:
        ids = [self._random.randrange(200) for _ in range(self._random.randint(1, 30))]
        prompt = self._random.choice([self._question(), ids, [self._question(), self._question()]])
        self._ask(_COMPLETIONS, self._fields(messages=None, prompt=prompt, stop=["\n\n"]))

    def _choices(self) -> None:
        self._ask(_CHAT, self._fields(n=self._random.randint(2, 4)))

    def _logprobs(self) -> None:
        if self._random.random() < 0.5:
            self._ask(_CHAT, self._fields(logprobs=True, top_logprobs=5))
        else:
            self._ask(_COMPLETIONS, self._fields(messages=None, prompt=self._question(), logprobs=3, echo=True))

    def _schema(self) -> None:
        """Send a new schema each time, so that a cache of them would grow."""
        properties = {f"n{self._random.randrange(10**6)}": {"type": "boolean"}, "topic": {"enum": _THINGS}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        text, reason = self._ask(_CHAT, self._fields(response_format=response_format, max_tokens=48))
        if reason == "stop" and list(json.loads(text)) != list(properties):
            raise ValueError("the reply does not keep to its schema")

    def _hang_up(self) -> None:
        self.kinds[self._kind] += 1
        with closing(self._connect()) as connection:
            connection.request("POST", _CHAT, _body(self._fields(max_tokens=2000, ignore_eos=True)))
            time.sleep(self._random.choice([0, 0.05, 0.5, 2]))

    def _bad_request(self) -> None:
        self._send("POST", _CHAT, self._random.choice(_BAD_BODIES), [400])
        self._send("POST", _CHAT, _body(self._fields(model=self._model) | self._random.choice(_BAD_FIELDS)), [400])
        self._send("POST", _CHAT, _body(self._fields(model=f"absent {self._random.random()}")), [404])

    def _long_prompt(self) -> None:
        """Send a prompt whose start the window evicts."""
        text = " ".join(self._question() for _ in range(50))
        self._ask(_CHAT, self._fields(messages=[_message("user", text)]))

    def _too_long(self) -> None:
        """Send a huge system prompt, which no window can evict."""
        messages = [_message("system", self._question() * self._random.randint(5000, 20000)), _message("user", "Hello")]
        self._send("POST", _CHAT, _body(self._fields(model=self._model, messages=messages)), [400])

    def _tenant(self) -> None:
        """Add, replace and remove a tenant, which other clients may be using."""
        if not self._hosting.acquire(blocking=False):
            return
        try:
            for _ in range(self._random.randint(1, 2)):
                self._send("PUT", f"/v1/tenants/{TEMPORARY}", _body({"path": TEMPORARY}), [200])
                self._ask(_CHAT, self._fields(model=TEMPORARY))
            self._send("DELETE", f"/v1/tenants/{TEMPORARY}", None, [200])
        finally:
            self._hosting.release()

    def _metrics(self) -> None:
        for route in ("/metrics", self._random.choice(["/health", "/v1/models"])):
            self._send("GET", route, None, [200])

    def _question(self) -> str:
        return self._random.choice(_ASKS).format(self._random.choice(_THINGS), number=self._random.randint(2, 99))

    def _fields(self, **changes: object) -> Json:
        rng = self._random
        is_streamed = self._random.random() < 0.5
        return {
            "model": rng.choices([self._model, RESIDENT, TEMPORARY], [7, 2, 1])[0],
            "messages": [_message("system", rng.choice(_SYSTEMS)), _message("user", self._question())],
            "max_tokens": rng.choice([1, 8, 16, 32, 64]),
            "temperature": rng.choice([0, 0.7, 1]),
            "seed": rng.getrandbits(31),
            "stream": is_streamed,
            "stream_options": {"include_usage": True} if is_streamed else None,
        } | changes

    def _ask(self, route: str, fields: Json) -> tuple[str, str | None]:
        """Return the first choice's text, and why it ended."""
        status, body = self._send("POST", route, _body(fields), [200, 404] if fields["model"] == TEMPORARY else [200])
        if status != 200:
            return "", None
        events = [line[6:] for line in body.splitlines() if line.startswith(b"data: {")] if fields["stream"] else [body]
        parts = [json.loads(each) for each in events]
        if error := parts[-1].get("error"):
            self.stream_errors += 1
            raise ValueError(f"an error event: {error['message']}")
        self.tokens += parts[-1]["usage"]["completion_tokens"]
        first = [choice for part in parts for choice in part["choices"] if choice["index"] == 0]
        texts = (each.get("text") or each.get("delta", each.get("message", {})).get("content") for each in first)
        return "".join(filter(None, texts)), first[-1]["finish_reason"]

    def _send(self, method: str, route: str, body: bytes | None, expected: Container[int]) -> tuple[int, bytes]:
        self.kinds[self._kind] += 1
        with closing(self._connect()) as connection:
            connection.request(method, route, body)
            response = connection.getresponse()
            status, answer = response.status, response.read()
        self.statuses[status] += 1
        if status not in expected:
            self.faults[f"{self._kind}: status {status}, {answer.decode(errors='replace'):.200}"] += 1
        return status, answer

    def _connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT_SECONDS)


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _body(fields: Json) -> bytes:
    return json.dumps({name: value for name, value in fields.items() if value is not None}).encode()
