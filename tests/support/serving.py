"""`ingot serve` as a process of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property

import anthropic
import httpx
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime.system import cpu
from tests.conftest import INGOT

HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
CACHE_LINE = r"(?m)^(A text may have|The window holds) [\d,]+ tokens\. The cache has .*\n"
REQUEST_LINE = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.+? \d{3}) \d+\.\d\ds ?(.*)\n"
TWO_CORES = pytest.mark.skipif(cpu.cores() < 2, reason="two replicas need two cores")


def alone_and_in_replicas(*marks):
    """Return a fixture's `params`: options under which a server must behave the same."""
    return [pytest.param([], id="alone"), pytest.param(["--replicas=2"], id="replicas", marks=[TWO_CORES, *marks])]


def events_of(stream):
    """Return the JSON of a stream's events. The client's own objects take a millisecond each to make."""
    return [json.loads(line[6:]) for line in stream.response.iter_lines() if line.startswith("data: {")]


class Api:
    def __init__(self, model, port, key):
        self.model, self.url, self.port = model, f"http://127.0.0.1:{port}", port
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self._headers, timeout=120, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "unused",
            max_retries=0,
            http_client=direct,
            _strict_response_validation=True,
        )

    @cached_property
    def claude(self):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "http_client": direct, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key=self.client.api_key, **options)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, headers=self._headers, trust_env=False)

    def chat(self, messages=HI, **options):
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def post(self, route, **fields):
        return self.http.post(f"/v1/{route}", json={"model": self.model, **fields})

    def open(self, **fields):
        """Return a connection that has asked for a completion, and reads nothing."""
        body = json.dumps({"model": self.model, **fields})
        headers = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, *names):
        return sum(sample.value for sample in self.samples() if sample.name in names)

    def by_replica(self, name):
        return {sample.labels["replica"]: sample.value for sample in self.samples() if sample.name == name}

    def wait_for_replies(self, count):
        deadline = time.monotonic() + 60
        while self.metric("ingot_replies_running", "ingot_replies_waiting") < count:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for(self, **values):
        deadline = time.monotonic() + 60
        while True:
            samples = self.samples()
            found = {name: sum(each.value for each in samples if each.name == f"ingot_{name}") for name in values}
            if found == values:
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.05)


class Server(Api):
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        ready = re.fullmatch(r"Serving (.+) at http://127\.0\.0\.1:(\d+)/v1 .*\n", process.stdout.readline())
        assert ready, self.log()
        super().__init__(ready[1], int(ready[2]), key)

    def whole_log(self):
        self._log.seek(0)
        return self._log.read()

    def log(self):
        """All but the line of each request, and the one on the cache's size."""
        return re.sub(REQUEST_LINE, "", re.sub(CACHE_LINE, "", self.whole_log()))

    def requests_logged(self):
        """Each one's method, path and status, and the rest after its time."""
        return re.findall(REQUEST_LINE, self.whole_log())


@contextmanager
def serving(build, *options, key="", ingot=INGOT, env=None):
    """Serve on one thread, which is quickest for a tiny model while another test has the other core."""
    command = [*ingot, "serve", *map(str, filter(None, [build])), "--port=0", "--threads=1", *options]
    environment = {name: value for name, value in os.environ.items() if name != "INGOT_API_KEY"}
    environment |= ({"INGOT_API_KEY": key} if key else {}) | (env or {})
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as process,
    ):
        try:
            yield Server(process, log, key)
        finally:
            if any(each.startswith("--replicas") for each in options):  # Ray's files are removed on the way out.
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
            process.kill()
