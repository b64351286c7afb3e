"""Times decoding, which is plain unless asked otherwise, for `ingot bench` and the comparison with llama.cpp."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from runtime.scheduler.sampling import Sampling
from runtime.scheduler.speculation.settings import OFF, Speculation
from runtime.system.errors import IngotError

if TYPE_CHECKING:  # The command line imports this module before it needs IREE.
    from runtime.engine.engine import Engine
    from runtime.engine.reply import Reply


def random_prompt(vocab_size: int, length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


def measure(
    engine: Engine, prompt_tokens: int, new_tokens: int, sampling: Sampling, tenant: str | None = None
) -> tuple[float, float]:
    return speeds(reply_to_time(engine, prompt_tokens, new_tokens, sampling, tenant).finish())


def speeds(reply: Reply) -> tuple[float, float]:
    """Return prefill and decode tokens per second, sampling included."""
    return reply.prompt_tokens / reply.prefill_seconds, (len(reply.token_ids) - 1) / reply.decode_seconds


def reply_to_time(
    engine: Engine,
    prompt_tokens: int,
    new_tokens: int,
    sampling: Sampling,
    tenant: str | None = None,
    speculation: Speculation = OFF,
) -> Reply:
    """Return a reply to a random prompt, with no prefix reuse.

    A setting that is not named takes Ingot's default and never the model's, so that every model samples alike.
    """
    if prompt_tokens + new_tokens > engine.max_tokens:
        excess = f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the limit of {engine.max_tokens}."
        raise IngotError(f"{excess} Lower --prompt-tokens or --new-tokens.")
    prompt = random_prompt(engine.registry.find(tenant).prompts.vocab_size, prompt_tokens)
    settings = Sampling(**sampling.resolve({})._asdict())
    count = new_tokens + 1  # The first token belongs to the prefill.
    return engine.generate(
        prompt, settings, max_tokens=count, ignore_eos=True, reuse_prefix=False, tenant=tenant, speculation=speculation
    )
