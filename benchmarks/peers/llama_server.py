"""llama.cpp's server, which is the program of its that speculates as users run it."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx

from runtime import IngotError
from runtime.scheduler.sampling import SamplingParams

_START_SECONDS = 120


class LlamaServer:
    def __init__(self, command: list[str], model: Path, threads: int) -> None:
        """`command` is the program's path, and its flags."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        own = ["-m", model, "-t", threads, "-c", 2048, "-np", 1, "--host", "127.0.0.1", "--port", port]
        quiet = subprocess.DEVNULL
        try:
            self._process = subprocess.Popen([*command, *map(str, own)], stdout=quiet, stderr=quiet)
        except OSError as error:
            raise IngotError(f"Cannot run {command[0]} ({error.strerror}). Give the path of a llama-server.") from error
        fresh = httpx.Limits(max_keepalive_connections=0)  # It drops idle ones while the others take their turns.
        self._client = httpx.Client(limits=fresh, base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        for _ in range(_START_SECONDS * 5):
            with suppress(httpx.TransportError):
                if self._process.poll() is not None:
                    break
                if self._client.get("/health").is_success:
                    return
            time.sleep(0.2)
        self.close()
        raise IngotError(f"{' '.join(command)} did not start. Run it by hand to see why.")

    def answer(self, prompt: list[int], most: int, sampling: SamplingParams) -> tuple[list[int], float, float]:
        """Return its tokens, the seconds until the first, and those for the rest, by its own clock."""
        settings = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        order = ["temperature", "top_k", "top_p", "min_p"]  # As Ingot's. Its own puts the temperature last.
        asked = dict(prompt=prompt, n_predict=most, cache_prompt=False, return_tokens=True, samplers=order)
        try:
            result = self._client.post("/completion", json=asked | settings).raise_for_status().json()
        except httpx.HTTPError as error:
            raise IngotError(f"llama-server gave no answer ({error}). Run it by hand to see why.") from error
        return result["tokens"], result["timings"]["prompt_ms"] / 1e3, result["timings"]["predicted_ms"] / 1e3

    def close(self) -> None:
        self._client.close()
        self._process.terminate()
        self._process.wait()
