"""The engine: a loaded build, and the one loop that generates tokens with it."""

import os
import threading
from collections.abc import Generator, Iterable, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from runtime.batch import Batch, Run
from runtime.cache import CachedSequence, SlotPool
from runtime.device import Device
from runtime.errors import IngotError
from runtime.manifest import TOKENIZER_FILE, Manifest
from runtime.reply import Reply
from runtime.sampling import Sampler, Sampling
from runtime.step import Step
from runtime.template import ChatTemplate, Message
from runtime.text import Detokenizer

PREFILL_CHUNK = 256  # Tokens per call. It bounds the step's temporary memory and does not change any result.
GPU_SLOTS = 8192  # At most, by default: a GPU commits the whole cache at once, and some models allow 16 GB of it.


class Engine:
    """Runs a build. Threads may share one; their replies take turns, a step at a time, and share the cache."""

    def __init__(
        self,
        build_folder: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        cache_slots: int | None = None,
    ) -> None:
        folder = Path(build_folder).expanduser()
        self.manifest = manifest = Manifest.load(folder)
        if cache_slots is not None and cache_slots < 1:
            raise IngotError(f"cache_slots is {cache_slots}, but must be at least 1.")
        opened = Device(manifest, device, threads)
        manifest.verify(folder)
        self._pool = SlotPool(
            cache_slots or (manifest.max_tokens if opened.is_cpu else min(manifest.max_tokens, GPU_SLOTS))
        )
        self.max_tokens = min(manifest.max_tokens, self._pool.capacity)
        self._step = Step(folder, manifest, opened, self._pool.capacity)
        self._tokenizer = None
        if TOKENIZER_FILE in manifest.files:
            self._tokenizer = Tokenizer.from_buffer((folder / TOKENIZER_FILE).read_bytes())
        self._lock = threading.RLock()
        self._previous = CachedSequence(self._pool)  # The last reply's, kept so that the next turn need not reread it.

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """`[len(token_ids), vocabulary]`, as a prompt is read."""
        tokens, sequence = self._checked(token_ids), CachedSequence(self._pool)
        try:
            return self._read(sequence, tokens, wanted=len(tokens))
        finally:
            with self._lock:
                sequence.truncate(0)

    def chat(self, messages: Sequence[Message], sampling: Sampling | None = None, **options: Any) -> Reply:
        """The assistant's next turn. The options are `generate`'s."""
        # The template has already put in the special tokens.
        return self.generate(self._encode(self._template.render(messages), add_special=False), sampling, **options)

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
        is_text, stop = isinstance(prompt, str), [stop] if isinstance(stop, str) else list(stop)
        tokens = self._checked(self._encode(prompt, add_special=True) if isinstance(prompt, str) else prompt)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 1):
            raise IngotError(f"max_tokens is {max_tokens}, but must be a whole number, at least 1.")
        if "" in stop:
            raise IngotError("A stop string is empty, and would match at once. Leave it out.")
        room = self.max_tokens - len(tokens) + 1  # The last token drawn is never read, so it needs no slot.
        return Reply(
            self._draw(tokens, Sampler(sampling or Sampling(), tokens), reuse_prefix),
            prompt_tokens=len(tokens),
            limit=min(max_tokens or room, room),
            stop_tokens=() if ignore_eos else self.manifest.text.stop_tokens,
            stop=stop,
            detokenizer=Detokenizer(self._tokenizer, tokens if is_text else ()) if self._tokenizer else None,
        )

    def check_chat(self) -> None:
        """Refuse now, before anyone has typed a message, if this build cannot chat."""
        self._template.render([{"role": "user", "content": "Hello"}])

    @cached_property
    def _template(self) -> ChatTemplate:
        self._need_tokenizer()
        return ChatTemplate(self.manifest.text)

    def _need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise IngotError("This build has no tokenizer. Give token ids (--token-ids), or use `ingot bench`.")
        return self._tokenizer

    def _encode(self, text: str, add_special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise IngotError(f"The prompt is not valid Unicode at character {error.start}. Give it as UTF-8.") from None
        return self._need_tokenizer().encode(text, add_special_tokens=add_special).ids if text else []

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        tokens, vocabulary = list(token_ids), self.manifest.shape.vocab_size
        if not tokens:
            raise IngotError("The prompt is empty. Give at least one token for the model to continue.")
        if len(tokens) > self.max_tokens:
            limited = self.max_tokens < self.manifest.max_tokens
            raise IngotError(
                f"The prompt has {len(tokens)} tokens, but the {'cache' if limited else 'model'} holds"
                f" {self.max_tokens}. Shorten it{', raise --cache-slots' * limited} or start a new chat."
            )
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= token < vocabulary:
                raise IngotError(f"{token!r} is not a token id of this model. Ids run from 0 to {vocabulary - 1}.")
        return list(map(int, tokens))

    def _draw(self, prompt: list[int], sampler: Sampler, reuse_prefix: bool) -> Generator[int, None, None]:
        """Tokens without end, until closed."""
        with self._lock:
            sequence = self._previous.fork(prompt[:-1] if reuse_prefix else [])
            self._previous.truncate(0)
        try:
            unread = prompt[len(sequence.tokens) :]
            while True:
                unread = [sampler.draw(self._read(sequence, unread, wanted=1)[0])]
                yield unread[0]
        finally:
            with self._lock:
                self._previous.truncate(0)
                self._previous = sequence

    def _read(self, sequence: CachedSequence, tokens: list[int], wanted: int) -> NDArray[np.float32]:
        """Append tokens to a sequence, and give the logits of the last `wanted`."""
        logits = []
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk, length = tokens[start : start + PREFILL_CHUNK], len(sequence.tokens)
            rows = min(len(chunk), max(0, wanted - (len(tokens) - start - len(chunk))))
            with self._lock:
                if len(chunk) > self._pool.free:
                    self._previous.truncate(0)
                try:
                    sequence.extend(chunk)
                    run = Run(chunk, sequence.slots, rows)
                    logits.append(self._step(Batch.causal([run], self.manifest.shape.sliding_window)))
                except BaseException:  # Ctrl-C too: a slot that may not have been written must never be reused.
                    sequence.truncate(length)
                    raise
        return np.concatenate(logits)
