"""How many tokens an engine holds, and what StreamingLLM keeps of a text that is longer."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from runtime.format.manifest import Manifest
from runtime.scheduler.cache_sizes import (
    MAX_RUNNING,
    MAX_WINDOWED_DRAFTS,
    PREFILL_CHUNK,
    CacheSizes,
    DeviceMemory,
    Room,
)
from runtime.system import advice
from runtime.system.advice import option
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError, PromptTooLong, TooLarge

CPU_MIXED_CHUNK = 32  # Beside other requests, whose next token waits for it. A CPU prefills no faster in larger ones.
SINKS = 4  # As in the StreamingLLM paper.
MIN_WINDOW = 2 * SINKS
_TEXTS = 4  # By default, the cache holds so many of the longest.

Window = int | Literal["auto"] | None


class Limits:
    def __init__(
        self, manifest: Manifest, cache_slots: int | None, window: Window, memories: Sequence[DeviceMemory] = ()
    ) -> None:
        """`memories` has that of each shard's device, unless the defaults will do."""
        if cache_slots is not None and cache_slots < 1:
            raise IngotError(f"cache_slots is {cache_slots}, but must be at least 1.")
        self._context, shape = manifest.max_tokens, manifest.shape
        sizes = CacheSizes(manifest, memories or [DeviceMemory()] * len(manifest.shards))
        self.uses_cpu = manifest.uses_cpu  # If so, that sets a step's pace.
        sliding = None if shape.has_mixed_windows else shape.sliding_window  # That of every layer.
        spare = PREFILL_CHUNK if window else 0  # A chunk's first tokens still attend to what its last ones evict.
        # A context that memory cannot hold is cut down, so that a long prompt is refused and kills nothing.
        for_one = sizes.fitting(lambda room: room.one_text, self._context, spare)
        longest = min(self._context, cache_slots or max(for_one, MIN_WINDOW))
        size = min(longest, sliding or longest) if window == "auto" else window
        self._check_window(size, cache_slots)
        # A model whose own sliding window is shorter than ours would never look back as far as the sinks.
        self.max_sinks = int(size) * 3 // 4 if size and size <= (sliding or size) else 0
        self.window = int(min(size, sliding or size)) if size else None
        self.attention_window = self.window or sliding  # The most tokens that one token attends to.
        self.per_sequence = self.window or longest  # The most slots that a sequence holds between steps.
        self.is_cut_by_memory = (
            not cache_slots and window in ("auto", None) and self.per_sequence == longest < self._context
        )
        affordable = sizes.fitting(lambda room: room.all_texts, _TEXTS * self.per_sequence, spare, self.per_sequence)
        self.slots: int = cache_slots or max(self.per_sequence, affordable)
        self.capacity = self.slots + spare
        self.max_tokens = min(self._context, self.slots) if self.window else longest
        self.shard_bytes = sizes.bytes(self.capacity, self.per_sequence)
        self.cache_bytes = sum(self.shard_bytes)
        self._advice = "" if manifest.cache_type == "int8" else " An export with --kv-cache int8 holds more."
        for size_there, there in zip(self.shard_bytes, sizes.shards, strict=True):
            if size_there > there.room.most:
                most = sizes.fitting(lambda room: room.most, self.slots, spare, self.window if cache_slots else None)
                raise self._too_large(size_there, there.room, most, "cache_slots" if cache_slots else "window")
        # Cached prefixes are evicted once this many slots are in use. On a CPU, a slot takes memory when first written.
        is_lazy = not cache_slots and any(each.is_cpu and each.caches for each in manifest.shards)
        self.soft_capacity = affordable + spare if is_lazy else self.capacity
        usual = zip(manifest.shards, sizes.bytes(self.soft_capacity, self.per_sequence), self.shard_bytes, strict=True)
        self.usual_bytes = [soft if each.is_cpu else whole for each, soft, whole in usual]  # By shard.
        self.mixed_chunk = CPU_MIXED_CHUNK if self.uses_cpu else PREFILL_CHUNK
        # The model's own window, if a sequence can outgrow it. Its layers then have slots of their own.
        self.layer_window = shape.sliding_window if (shape.sliding_window or 0) < self.per_sequence else None
        self.window_capacity = sizes.window_capacity(self.capacity, self.per_sequence)
        self.recurrent_states = sizes.states
        self.max_running, self.max_drafts = MAX_RUNNING, self.capacity
        if self.window_capacity < self.capacity:
            self.max_running, self.max_drafts = sizes.windows, MAX_WINDOWED_DRAFTS
        if sizes.states:
            self.max_running = self.max_drafts = sizes.running_on_states
        self.long_after = shape.long_after if (shape.long_after or 0) < self.per_sequence else None

    def __str__(self) -> str:
        """Say what was chosen, for a user."""
        kind = "The window holds" if self.window else "A text may have"
        text = f"{kind} {self.per_sequence:,} tokens"
        if self.is_cut_by_memory:
            text += f", as memory does not allow the model's {self._context:,}"
        text += f". The cache has {self.slots:,} slots, and takes up to {readable_size(self.cache_bytes)}."
        return text + self._advice * self.is_cut_by_memory

    def _check_window(self, size: object, cache_slots: int | None) -> None:
        largest = min(self._context, cache_slots or self._context)
        if size is not None and not (isinstance(size, Integral) and MIN_WINDOW <= int(size) <= largest):
            holder = "model" if largest == self._context else f"cache ({option('cache_slots')})"
            raise IngotError(
                f"The window is {size!r}, but must be from {MIN_WINDOW} to {largest} tokens, which is what the"
                f" {holder} holds."
            )

    def _too_large(self, size: int, room: Room, most: int, setting: str) -> TooLarge:
        lower = f"Lower {option(setting)} to {most} or less.{self._advice}"
        return TooLarge(
            f"A cache of {self.slots} slots takes {readable_size(size)}, and does not fit in the"
            f" {readable_size(room.most)} of memory that the weights leave."
            f" {lower if most >= MIN_WINDOW else 'Free some, or use fewer bits or a smaller model.'}"
        )

    def is_long(self, length: int) -> bool:
        """Return whether a text of so many tokens takes LongRoPE's long frequencies."""
        return length > (self.long_after or length)

    def sinks(self, system_tokens: int = 0, is_part: bool = False) -> int:
        """Return how many of a text's first tokens are never evicted. With `is_part`, only a start was counted."""
        if not self.max_sinks:
            return 0
        if system_tokens > self.max_sinks:
            raise IngotError(
                f"The system prompt takes {'over ' if is_part else ''}{system_tokens} tokens, but a window of"
                f" {self.window} can keep {self.max_sinks}. Shorten it. A larger {option('window')} keeps more."
            )
        return max(SINKS, system_tokens)

    def recent(self, sinks: int) -> int:
        """Return how many of a text's last tokens are kept."""
        return self.per_sequence - sinks

    def max_new_tokens(self, length: int, is_part: bool = False) -> int:
        """Return how many tokens can follow a prompt, or refuse it. The last is never computed, so needs no slot."""
        if self.window:
            return self._context  # A model that loops must end by itself.
        if length > self.max_tokens:
            holder = "cache" if self.max_tokens < self._context else "model"
            larger = f" More {option('cache_slots')} would hold more." if holder == "cache" else ""
            window = "--window auto" if advice.in_command else 'window="auto" (streaming_llm=True in LanguageModel)'
            raise PromptTooLong(
                f"The prompt has {'over ' if is_part else ''}{length} tokens, but the {holder} holds {self.max_tokens}."
                f" Shorten it, or start a new chat.{larger} With {window}, old tokens are evicted instead."
            )
        return self.max_tokens - length + 1
