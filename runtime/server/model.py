"""The models that are served, which are the base and its tenants: their names, and what requests need of them."""

import time
from functools import cached_property

from runtime.engine import Engine
from runtime.errors import IngotError
from runtime.prompts import Prompts
from runtime.server.call_format import CallFormat
from runtime.server.errors import Refusal
from runtime.server.grammar import Vocabulary
from runtime.server.shapes import Model
from runtime.tenants.roster import Tenant

LONGEST_REPLY = 32_768  # Tokens, unless the model's context is longer.


class ServedModel:
    def __init__(self, engine: Engine, tenant: Tenant) -> None:
        self.engine, self.tenant, self.name, self.prompts = engine, tenant, tenant.name, tenant.prompts
        self.fingerprint, self._call_format = f"fp_{tenant.checksum[:10]}", _call_format(tenant.prompts)
        self.card: Model = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ingot",
            "max_model_len": engine.limits.per_sequence,
            "random_weights": engine.manifest.random_weights,
            # Unless this says not to, Open WebUI sends tools of its own with every chat.
            "info": {"meta": {"capabilities": {"builtin_tools": bool(self._call_format), "vision": False}}},
        }

    def most_tokens(self, asked: int | None) -> int | None:
        """A window lets a reply go on without end, and all of it would wait in memory for a slow client."""
        return asked and min(asked, max(self.engine.manifest.max_tokens, LONGEST_REPLY))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.prompts.need_tokenizer(), self.prompts.vocab_size, self.prompts.settings.stop_tokens)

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


class ServedModels:
    """For the event loop's thread. The base also answers to the name that it was started by."""

    def __init__(self, engine: Engine, typed_name: str) -> None:
        self.engine, self._typed_name, self._served = engine, typed_name, dict[Tenant, ServedModel]()
        self.base = self.all()[0]

    def all(self) -> list[ServedModel]:
        tenants = [self.engine.roster.base, *self.engine.roster.named.values()]
        self._served = {each: self._served.get(each) or ServedModel(self.engine, each) for each in tenants}
        return list(self._served.values())

    def find(self, name: str) -> ServedModel:
        named = {each.name: each for each in self.all()}
        if model := ({self._typed_name: self.base} | named).get(name):
            return model
        message = f"There is no model {name[:200]!r} here. Ask for {' or '.join(map(repr, named))}."
        raise Refusal(message, "model", status=404, code="model_not_found")


def _call_format(prompts: Prompts) -> CallFormat | None:
    try:
        tokenizer, template = prompts.need_tokenizer(), prompts.template
    except IngotError:  # It can still complete text or token ids.
        return None
    return CallFormat.of(template, list(filter(None, map(tokenizer.id_to_token, prompts.settings.stop_tokens))))
