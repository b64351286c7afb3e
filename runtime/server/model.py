"""A served model, which is the base or one of its tenants, with what requests need of it."""

import os
import time
from typing import Any

from runtime.engine.engine import Engine
from runtime.engine.grammars import Grammars
from runtime.engine.prompts import Prompts
from runtime.engine.reply import Reply
from runtime.engine.tenant_registry import Tenant
from runtime.format.manifest import Manifest
from runtime.scheduler.request import Prompt
from runtime.scheduler.sampling import UNFILTERED, Sampling
from runtime.server.protocol import SamplingRequest
from runtime.server.service import ModelCard, ServiceOptions

# Unless the model's context is longer. With a window a reply could go on without end, and fill the memory.
MAX_REPLY_TOKENS = 32_768


def base_card(manifest: Manifest, prompts: Prompts, max_model_len: int, grammars: Grammars) -> ModelCard:
    return ModelCard(
        name=manifest.model,
        aliases=(),
        is_tenant=False,
        created=int(time.time()),
        max_model_len=max_model_len,
        random_weights=manifest.random_weights,
        capabilities=grammars.capabilities(manifest),
        checksum=manifest.checksum,
        size=manifest.size,
        weights=manifest.weights_label,
        hidden_size=manifest.shape.hidden_size,
        chat_template=prompts.settings.chat_template,
        on_gpu=manifest.uses_gpu,
    )


class ServedModel:
    def __init__(self, engine: Engine, tenant: Tenant, options: ServiceOptions) -> None:
        self.engine, self.tenant, self.prompts = engine, tenant, tenant.prompts
        self.thinking = options.thinking
        self.fingerprint = f"fp_{tenant.checksum[:10]}"
        self.grammars = tenant.grammars
        card = base_card(engine.manifest, self.prompts, engine.limits.per_sequence, self.grammars)
        if tenant is engine.registry.base:
            files = [os.path.basename(each) for each in options.aliases if each.lower().endswith(".gguf")]
            self.card = card._replace(name=options.name or tenant.name, aliases=(tenant.name, *options.aliases, *files))
        else:
            self.card = card._replace(name=tenant.name, is_tenant=True, checksum=tenant.checksum)

    def reply(self, request: SamplingRequest, number: int, prompt: Prompt, **options: Any) -> Reply:
        """Return the reply for the request's choice `number`, not yet submitted. The options are `Engine.reply`'s."""
        sampling = {**UNFILTERED.named, **request.api_sampling.named, **self.prompts.settings.sampling}
        sampling |= request.sampling.named
        if "seed" in sampling:
            sampling["seed"] = (sampling["seed"] + number) % 2**64
        if request.max_tokens is not None:
            limit = max(self.engine.manifest.max_tokens, MAX_REPLY_TOKENS)
            options["max_tokens"] = min(max(request.max_tokens, 1), limit)
        options |= dict(stop=request.stop, ignore_eos=request.ignore_eos, logprobs=request.logprobs)
        return self.engine.reply(self.tenant, prompt, Sampling(**sampling), bias=request.logit_bias, **options)
