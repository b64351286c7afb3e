"""The models that are served, which are the base and its tenants: their names, and what requests need of them."""

import time
from collections.abc import Iterable, Sequence
from functools import cached_property

from runtime.engine.engine import Engine
from runtime.engine.prompts import Prompts
from runtime.engine.tenant_registry import Tenant
from runtime.server.call_format import CallFormat
from runtime.server.errors import Refusal
from runtime.server.grammar import Vocabulary
from runtime.server.shapes import Model
from runtime.system.errors import IngotError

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
    """For the event loop's thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._served = engine, dict[Tenant, ServedModel]()

    def all(self) -> dict[str, ServedModel]:
        """By name, with the base first."""
        tenants = [self._engine.roster.base, *self._engine.roster.named.values()]
        self._served = {each: self._served.get(each) or ServedModel(self._engine, each) for each in tenants}
        return {each.name: each for each in self._served.values()}

    def named(self, names: Sequence[str]) -> list[ServedModel]:
        served = self.all()
        if gone := [name for name in names if name not in served]:  # A tenant is removed in another thread.
            raise no_such_model(gone[0], served)
        return [served[name] for name in names]


def no_such_model(name: str, known: Iterable[str]) -> Refusal:
    message = f"There is no model {name[:200]!r} here. Ask for {' or '.join(map(repr, known))}."
    return Refusal(message, "model", status=404, code="model_not_found")


def _call_format(prompts: Prompts) -> CallFormat | None:
    try:
        tokenizer, template = prompts.need_tokenizer(), prompts.template
    except IngotError:  # It can still complete text or token ids.
        return None
    return CallFormat.of(template, list(filter(None, map(tokenizer.id_to_token, prompts.settings.stop_tokens))))
