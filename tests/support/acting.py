"""A tiny model that plays the part of a published one, with its real chat template and special tokens.

The compiled step runs and fills the cache. But the sampler is given logits that prefer the next token of a script, so a
reply is that script wherever its grammar and budget allow. The server runs in this process, so that this can be done.
"""

import os
import shutil
import threading
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import transformers
import uvicorn
from tokenizers import AddedToken

from runtime import Engine
from runtime.constraints.grammar import Vocabulary
from runtime.scheduler.sampling import Sampler
from runtime.server.app import make_app
from runtime.server.local import LocalService
from runtime.server.service import ServiceOptions
from tests.conftest import export
from tests.support import converting
from tests.support.serving import Api

_CHATML, _THINK, _CALL = "<|im_end|> <|im_start|>", "<think> </think>", "<tool_call> </tool_call>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"
_GEMMA = '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|> <|think|>'
# The template's file among llama.cpp's, the special tokens with the one that ends a turn first, and other added tokens.
FAMILIES = {
    "qwen3": ("Qwen-Qwen3-0.6B", _CHATML, f"{_THINK} {_CALL} <|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|>"),
    "qwen3.5": ("Qwen3.5-4B", _CHATML, f"{_THINK} {_CALL}"),
    "qwen3-coder": ("Qwen3-Coder", _CHATML, f"{_THINK} {_CALL}"),
    "qwq": ("Qwen-QwQ-32B", _CHATML, f"{_THINK} {_CALL}"),
    "gpt-oss": (
        "openai-gpt-oss-120b",
        "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
    ),
    "gemma4": ("google-gemma-4-31B-it", _GEMMA, ""),
    "llama3": ("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|> <|eom_id|> <|python_tag|> <|start_header_id|>", ""),
    "ministral": ("mistralai-Ministral-3-14B-Reasoning-2512", _MISTRAL, ""),
    "mistral-small": ("Mistral-Small-3.2-24B-Instruct-2506", _MISTRAL, ""),
    "smollm3": ("HuggingFaceTB-SmolLM3-3B", _CHATML, _THINK),
    "granite": ("ibm-granite-granite-3.3-2B-Instruct", "<|end_of_text|> <|tool_call|> <|start_of_role|>", ""),
}


def published_template(name):
    path = Path(os.environ.get(converting.SOURCE, "")) / "models" / "templates" / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(f"needs {converting.SOURCE}, a folder with llama.cpp's models/templates")
    return path.read_text(encoding="utf-8")


def dressed_as(family, checkpoint, folder):
    """Return a copy of the checkpoint with the family's template and tokens, and transformers' tokenizer for it."""
    name, special, others = FAMILIES[family]
    template, folder = published_template(name), shutil.copytree(checkpoint, folder / family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in special.split()])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in others.split()])
    tokenizer.chat_template, tokenizer.eos_token = template, special.split()[0]
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


class Actor:
    """Gives each reply the next of the scripts. If a token is forced on it, it goes on from where it would say that."""

    def __init__(self, engine, patch):
        prompts, self._scripts = engine.prompts, deque()
        self._bytes = [*map(Vocabulary(prompts.tokenizer, prompts.vocab_size, [2]).bytes_of, range(prompts.vocab_size))]
        self._end = prompts.tokenizer.token_to_id(prompts.settings.special_tokens["eos_token"])
        self.prompts, self.refused = [], []  # The text of each prompt, and what was left of a script that was cut.
        begin, sample = Sampler.__init__, Sampler.sample

        def with_script(sampler, settings, prompt, *others):
            begin(sampler, settings._replace(temperature=0), prompt, *others)
            self.prompts.append(prompts.tokenizer.decode(prompt, skip_special_tokens=False))
            sampler.script = self._scripts.popleft().encode()

        def acted(sampler, logits):
            wanted = [len(each) if sampler.script.startswith(each) else 0 for each in self._bytes]
            wanted[self._end] = max(wanted[self._end], 0.5)
            said = self._bytes[token := sample(sampler, np.array(wanted, np.float32))]
            if sampler.script and not sampler.script.startswith(said):
                self.refused.append(sampler.script.decode(errors="replace"))
            sampler.script = sampler.script.split(said, 1)[-1]
            return token

        patch.setattr(Sampler, "__init__", with_script)
        patch.setattr(Sampler, "sample", acted)

    def will_say(self, *scripts):
        self._scripts, self.prompts, self.refused = deque(scripts), [], []


@contextmanager
def acting(folder, key="", **options):
    """Yield an `Api` that has an `actor` and an `engine`."""
    service = LocalService(lambda: Engine(export(folder)), ServiceOptions(256, **options))
    config = uvicorn.Config(make_app(service, key, None), port=0, log_level="error", loop="asyncio", ws="none")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        api = Api(service.engine.manifest.model, server.servers[0].sockets[0].getsockname()[1], key)
        with pytest.MonkeyPatch.context() as patch:
            api.engine, api.actor = service.engine, Actor(service.engine, patch)
            yield api
    finally:
        server.should_exit = True
        thread.join()
