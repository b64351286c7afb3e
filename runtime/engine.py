"""The engine: a loaded build, and the replies that it gives."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.cache import CachedSequence
from runtime.device import Device
from runtime.errors import IngotError
from runtime.limits import Limits, Window
from runtime.manifest import Manifest
from runtime.prompts import Prompts
from runtime.reader import Prompt, Reader
from runtime.reply import Reply
from runtime.sampling import Sampler, Sampling
from runtime.step import Step
from runtime.template import Message, exchange
from runtime.text import Detokenizer


class Engine:
    """Runs a build. Threads may share one; their replies take turns, a step at a time, and share the cache."""

    def __init__(
        self,
        build_folder: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        cache_slots: int | None = None,
        window: Window = None,
    ) -> None:
        folder = Path(build_folder).expanduser()
        self.manifest = manifest = Manifest.load(folder)
        opened = Device(manifest, device, threads)
        manifest.verify(folder)
        self.limits = limits = Limits(manifest, opened.is_cpu, cache_slots, window)
        self.max_tokens, self.window = limits.max_tokens, limits.window
        self.reader = Reader(Step(folder, manifest, opened, limits.capacity), limits)
        self.prompts = Prompts(folder, manifest)

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """`[len(token_ids), vocabulary]`, as a prompt is read."""
        tokens, sequence = self.prompts.checked(token_ids), self.reader.new_sequence()
        self.limits.room(len(tokens))
        try:
            return self.reader.read(sequence, tokens, wanted=len(tokens))
        finally:
            self.reader.clear(sequence)

    def chat(
        self,
        messages: Sequence[Message],
        sampling: Sampling | None = None,
        *,
        reuse_prefix: bool = True,
        **options: Any,
    ) -> Reply:
        """The assistant's next turn. The options are `generate`'s."""
        prompt = self.chat_prompt(messages)
        return self.reply(prompt, self.reader.borrow(prompt, reuse_prefix), sampling, (), **options)

    def generate(
        self,
        prompt: str | Iterable[int],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        reuse_prefix: bool = True,
    ) -> Reply:
        """Continue plain text or token ids. Bad input is refused here; the work starts when the reply is read."""
        if isinstance(prompt, str):
            tokens = continued = self.prompts.text(prompt, add_special=True)
        else:
            tokens, continued = self.prompts.checked(prompt), []
        request = Prompt(tokens, self.limits.sinks())
        lease = self.reader.borrow(request, reuse_prefix)
        return self.reply(request, lease, sampling, continued, max_tokens=max_tokens, stop=stop, ignore_eos=ignore_eos)

    def check_chat(self, system: Sequence[Message] = ()) -> None:
        """Refuse now, before anyone has typed a message, if this build cannot chat."""
        self.chat_prompt([*system, *exchange("Hello")])

    def chat_prompt(self, messages: Sequence[Message]) -> Prompt:
        tokens = self.prompts.chat(messages)
        return Prompt(tokens, self.limits.sinks(self.prompts.system_length(messages, tokens)) if self.window else 0)

    def reply(
        self,
        prompt: Prompt,
        lease: AbstractContextManager[CachedSequence],
        sampling: Sampling | None,
        continued: Sequence[int],
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Reply:
        """`continued` is the prompt if the reply's text is to join on to it."""
        room, stop = self.limits.room(len(prompt.tokens)), [stop] if isinstance(stop, str) else list(stop)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 1):
            raise IngotError(f"max_tokens is {max_tokens}, but must be a whole number, at least 1.")
        if "" in stop:
            raise IngotError("A stop string is empty, and would match at once. Leave it out.")
        sampler = Sampler(sampling or Sampling(), prompt.tokens[-(self.window or 0) :])
        return Reply(
            self.reader.draw(lease, prompt, sampler),
            prompt_tokens=len(prompt.tokens),
            notice=self._notice(prompt),
            limit=(max_tokens or room) if self.window else min(max_tokens or room, room),
            stop_tokens=() if ignore_eos else self.manifest.text.stop_tokens,
            stop=stop,
            detokenizer=Detokenizer(self.prompts.tokenizer, continued) if self.prompts.tokenizer else None,
        )

    def _notice(self, prompt: Prompt) -> str | None:
        """What of the new text is evicted before the reply has begun."""
        recent = self.limits.recent(prompt.sinks)
        if not (dropped := prompt.tokens[max(prompt.sinks, prompt.start) : -recent]):
            return None
        return (
            f"The prompt has {len(prompt.tokens) - prompt.start} tokens, and the window holds {self.window}."
            f" It dropped {len(dropped)}{self.prompts.quote(dropped)}, so the reply sees the last {recent}."
        )
