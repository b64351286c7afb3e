"""Ray nodes on this machine's loopback, and a load to keep on them."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from runtime.cluster.connection import NO_REPORTS, ON_LOOPBACK
from tests.support.serving import ENDLESS, events_of

# `ray start` itself, less the process that would reach out of this machine. Ray would give a node that can join others
# the machine's outside address.
_RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
from runtime.cluster.patches import without_dashboard
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda address=None: "127.0.0.1"
with without_dashboard():
    main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := is_so()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def family(process):
    return [root := psutil.Process(process.pid), *root.children(recursive=True)]


def replicas_under(process):
    def is_replica(each):
        with suppress(psutil.Error):
            return "iree/_runtime_libs" in "".join(one.path for one in each.memory_maps())

    return list(filter(is_replica, family(process)[1:]))


def kill(processes):
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()


# Stops one thread of another process, as a debugger would, until that process ends.
_FREEZE = """
import ctypes, os, sys
thread, libc = int(sys.argv[1]), ctypes.CDLL(None)
print(libc.ptrace(0x4206, thread, 0, 0) or libc.ptrace(0x4207, thread, 0, 0), flush=True)
while os.WIFSTOPPED(os.waitpid(thread, 0x40000000)[1]):
    pass
"""


@contextmanager
def hanging(replica):
    """Stop the thread that runs its kernels. All else goes on, as when a GPU never finishes a step."""
    (worker,) = (
        each for each in Path(f"/proc/{replica.pid}/task").iterdir() if "iree-worker" in (each / "comm").read_text()
    )
    with subprocess.Popen([sys.executable, "-c", _FREEZE, worker.name], stdout=subprocess.PIPE) as tracer:
        try:
            if int(tracer.stdout.readline()):
                pytest.skip("not run: this system lets no process trace another")
            yield
        finally:
            tracer.kill()


@contextmanager
def frozen(replica):
    replica.suspend()
    yield


class Cluster:
    """Each node has one core, and a cache folder of its own."""

    def __init__(self, folder, ray_folder):
        self.address, self.folder, self._ray_folder = f"127.0.0.1:{free_port()}", folder, ray_folder
        self.env = NO_REPORTS | ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Serve kills a proxy that misses three of these checks as it starts. Beside other tests, 15 seconds is too few.
        self.env["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "20"
        self.nodes = []

    def start_node(self, name, **env):
        head = ["--head", f"--port={self.address.partition(':')[2]}", "--include-dashboard=false"]
        head += [f"--ray-client-server-port={free_port()}", f"--temp-dir={self._ray_folder}"]
        ports = [f"--{each}-port=0" for each in ("min-worker", "max-worker", "dashboard-agent-listen")]
        options = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}", *ports]
        options += [f"--address={self.address}"] if self.nodes else head
        env = os.environ | self.env | {"XDG_CACHE_HOME": str(self.folder / name), "PYTHONUNBUFFERED": "1"} | env
        with (log := self.folder / f"{name}.log").open("w") as output:
            command = [sys.executable, "-c", _RAY, "start", "--block", *options]
            self.nodes.append(node := subprocess.Popen(command, env=env, stdout=output, stderr=output))
        wait_until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()
        return node

    @contextmanager
    def running(self, config, api, log):
        """Ray's own `serve run` reads the file. The block starts once `api` answers."""

        def is_ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return api.http.get("/health").status_code == 200

        command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "-a", self.address, config]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=os.environ | self.env, stdout=output, stderr=output) as process,
        ):
            try:
                wait_until(is_ready)
                yield
            finally:
                process.send_signal(signal.SIGINT)

    def close(self):
        for node in self.nodes:
            if node.poll() is None:
                kill(family(node))
            node.wait()


@contextmanager
def empty_cluster(folder):
    """Yield a cluster with no nodes. Ray's sockets need a short path."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short,
        closing(Cluster(folder, short)) as cluster,
    ):
        yield cluster


@contextmanager
def asking(api, prompt, clients=3):
    """Send greedy completions back to back. Yield the list of their texts, or of the errors that came instead."""
    answers, is_over = [], threading.Event()

    def ask():
        while not is_over.is_set():
            try:
                answers.append(api.complete(prompt, temperature=0, max_tokens=48).choices[0].text)
            except openai.OpenAIError as error:
                answers.append(error)

    for each in (threads := [threading.Thread(target=ask) for _ in range(clients)]):
        each.start()
    try:
        yield answers
    finally:
        is_over.set()
        for each in threads:
            each.join()


def long_stream(api, number):
    """An unseeded reply would differ on another replica, but for the gateway. Only odd numbers have a seed."""
    options = {"seed": number} if number % 2 else {}
    return api.chat([{"role": "user", "content": str(number)}], stream=True, extra_body=ENDLESS, **options)


def endless_streams(api):
    """Open streams until every replica has one."""
    streams = []
    while not (streams and all(api.by_replica("ingot_replies_running").values())):
        streams.append(long_stream(api, len(streams)))
        api.wait_for(replies_running=len(streams))
    return streams


def ending_of(stream):
    """Return the finish reason, or the error's code and message."""
    last = events_of(stream)[-1]
    return (last["error"]["code"], last["error"]["message"]) if "error" in last else last["choices"][0]["finish_reason"]


def text_of(stream):
    *deltas, last = events_of(stream)
    assert last["choices"][0]["finish_reason"] == "length"
    return "".join(each["choices"][0]["delta"].get("content") or "" for each in deltas)


def survive(api, fault):
    """Call `fault` while every replica has a stream, and others ask. Return the streams' texts, once all are whole."""
    expected, streams = api.complete("hi", temperature=0, max_tokens=48).choices[0].text, endless_streams(api)
    with ThreadPoolExecutor(len(streams)) as pool:
        texts = pool.map(text_of, streams)
        with asking(api, "hi") as answers:
            wait_until(lambda: answers)
            fault()
        assert set(answers) == {expected}
        return list(texts)
