"""A served model, which is the base or one of its tenants, with what requests need of it."""

import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from runtime.engine.engine import Engine
from runtime.engine.reply import Reply
from runtime.engine.tenant_registry import Tenant
from runtime.scheduler.request import Prompt
from runtime.scheduler.sampling import UNFILTERED, Sampling
from runtime.server.constraints.grammar import Vocabulary
from runtime.server.constraints.tool_calls import CallFormat
from runtime.server.errors import ApiError
from runtime.server.protocol import BaseRequest
from runtime.server.service import ModelCard
from runtime.system.errors import IngotError

# Unless the model's context is longer. With a window a reply could go on without end, and fill the memory.
MAX_REPLY_TOKENS = 32_768


class ServedModel:
    def __init__(self, engine: Engine, tenant: Tenant) -> None:
        self.engine, self.tenant, self.prompts = engine, tenant, tenant.prompts
        self.fingerprint = f"fp_{tenant.checksum[:10]}"
        self.call_format: CallFormat | None = None
        with suppress(IngotError):  # With no tokenizer or template, it can still complete text or token ids.
            stop_spellings = map(self.prompts.need_tokenizer().id_to_token, self.prompts.settings.stop_tokens)
            self.call_format = CallFormat.of(self.prompts.template, list(filter(None, stop_spellings)))
        max_model_len, random_weights = engine.limits.per_sequence, engine.manifest.random_weights
        self.card = ModelCard(tenant.name, int(time.time()), max_model_len, random_weights, bool(self.call_format))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.prompts.need_tokenizer(), self.prompts.vocab_size, self.prompts.settings.stop_tokens)

    def need_call_format(self) -> CallFormat:
        if self.call_format:
            return self.call_format
        raise ApiError(
            f"{self.card.name} does not support tools: its chat template does not write calls with JSON arguments."
            " Leave them out, or serve a model such as Llama 3.1, Mistral Nemo or Qwen 2.5.",
            "tools",
            code="unsupported_parameter",
        )

    def reply(self, request: BaseRequest, number: int, prompt: Prompt, **options: Any) -> Reply:
        """Return the reply for the request's choice `number`, not yet submitted. The options are `Engine.reply`'s."""
        sampling = {**UNFILTERED.named, **self.prompts.settings.sampling, **request.sampling.named}
        if "seed" in sampling:
            sampling["seed"] = (sampling["seed"] + number) % 2**64
        if request.max_tokens is not None:
            limit = max(self.engine.manifest.max_tokens, MAX_REPLY_TOKENS)
            options["max_tokens"] = min(max(request.max_tokens, 1), limit)
        options |= dict(stop=request.stop, ignore_eos=request.ignore_eos, logprobs=request.logprobs)
        return self.engine.reply(self.tenant, prompt, Sampling(**sampling), bias=request.logit_bias, **options)
