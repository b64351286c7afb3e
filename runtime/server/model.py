"""The model that is served: its name, and what requests need of it beyond the engine."""

import time
from functools import cached_property
from pathlib import Path

from runtime.engine import Engine
from runtime.errors import IngotError
from runtime.server.call_format import CallFormat
from runtime.server.errors import Refusal
from runtime.server.grammar import Vocabulary
from runtime.server.shapes import Model

LONGEST_REPLY = 32_768  # Tokens, unless the model's context is longer.


class ServedModel:
    def __init__(self, engine: Engine, typed_name: str) -> None:
        """A checkpoint's folder is listed by its last part. The model also answers to the name it was started by."""
        self.engine, manifest = engine, engine.manifest
        self.name = path.name if (path := Path(manifest.model)).is_absolute() else manifest.model
        self._names, self.fingerprint = {self.name, manifest.model, typed_name}, f"fp_{manifest.checksum[:10]}"
        self._call_format = _call_format(engine)
        self.card: Model = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ingot",
            "max_model_len": engine.limits.per_sequence,
            "random_weights": manifest.random_weights,
            # Unless this says not to, Open WebUI sends tools of its own with every chat.
            "info": {"meta": {"capabilities": {"builtin_tools": bool(self._call_format), "vision": False}}},
        }

    def check_name(self, name: str) -> None:
        if name not in self._names:
            message = f"There is no model {name[:200]!r} here. Ask for {self.name!r}."
            raise Refusal(message, "model", status=404, code="model_not_found")

    def most_tokens(self, asked: int | None) -> int | None:
        """A window lets a reply go on without end, and all of it would wait in memory for a slow client."""
        return asked and min(asked, max(self.engine.manifest.max_tokens, LONGEST_REPLY))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        manifest = self.engine.manifest
        return Vocabulary(self.engine.prompts.need_tokenizer(), manifest.shape.vocab_size, manifest.text.stop_tokens)

    @property
    def call_format(self) -> CallFormat:
        if self._call_format:
            return self._call_format
        raise Refusal(
            f"{self.name} does not support tools: its chat template does not write calls with JSON arguments."
            " Leave them out, or serve a model such as Llama 3.1, Mistral Nemo or Qwen 2.5.",
            "tools",
            code="unsupported_parameter",
        )


def _call_format(engine: Engine) -> CallFormat | None:
    try:
        tokenizer, template = engine.prompts.need_tokenizer(), engine.prompts.template
    except IngotError:  # It can still complete text or token ids.
        return None
    return CallFormat.of(template, list(filter(None, map(tokenizer.id_to_token, engine.manifest.text.stop_tokens))))
