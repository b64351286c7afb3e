"""Any build of `llama-bench`, from llama.cpp or from ik_llama.cpp. It makes its own prompts, of random tokens."""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.rounds import Speeds
from runtime import IngotError

# ik_llama.cpp decodes fastest with repacked weights, but may prefill faster without. -thp gives it Ingot's huge pages.
_IK_SETTINGS = ("-rtr 1 -fa 1 -thp 1", "-rtr 1 -fa 0 -thp 1", "-rtr 0 -fa 1 -thp 1")
_SETTINGS = ("-fa 1", "-fa 0")


def run(program: Path | str, *options: object) -> str:
    try:
        result = subprocess.run(list(map(str, (program, *options))), capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise IngotError(f"Cannot run {program} ({error.strerror}). Give the path of a llama-bench.") from error
    if result.returncode and "--help" not in options:
        raise IngotError(f"{program} ended with status {result.returncode}: {result.stderr.strip()[-1000:]}")
    return result.stdout


def tests(program: Path | str, model: Path, *options: object) -> list[dict[str, Any]]:
    """Return its results. ik_llama.cpp prints other things among them."""
    lines = run(program, "-m", model, "-o", "json", *options).splitlines()
    return list(json.loads("".join(each for each in lines if each.startswith(("[", "]", "  ")))))


def contenders(program: Path, model: Path, threads: int) -> dict[str, "partial[LlamaBench]"]:
    """Return what makes one for each setting that may be the program's best, by its name."""
    is_ik = "--run-time-repack" in run(program, "--help")
    name, settings = ("ik_llama.cpp", _IK_SETTINGS) if is_ik else ("llama-bench", _SETTINGS)
    return {f"{name}, {each}": partial(LlamaBench, program, model, f"-t {threads} {each}", is_ik) for each in settings}


class LlamaBench:
    def __init__(self, program: Path, model: Path, flags: str, is_ik: bool) -> None:
        self._tests, self._is_ik = partial(tests, program, model, "-r", 1, *flags.split()), is_ik
        self.description = f"{program} {flags}"

    def measure(self, prompt: list[int], new_tokens: int) -> Speeds:
        """It decodes after as many tokens as the prompt has. The time of loading and of warming up is left out."""
        length = len(prompt)
        if self._is_ik:
            # Its own warm-up is a single token, which leaves a prompt's buffers untouched.
            _, prefill, decode = self._tests("-p", f"{length},{length}", "-n", 0, "-gp", f"{length},{new_tokens}")
        else:
            prefill, decode = *self._tests("-p", length, "-n", 0), *self._tests("-p", 0, "-n", new_tokens, "-d", length)
        return prefill["avg_ts"], decode["avg_ts"]
