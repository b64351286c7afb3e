"""How many tokens an engine holds, and what StreamingLLM keeps of a text that is longer."""

from bisect import bisect
from numbers import Integral
from typing import Literal

from runtime.format.manifest import PAGE, Manifest
from runtime.system.errors import IngotError, PromptTooLong
from runtime.system.hardware import host_memory, whole_memory

PREFILL_CHUNK = 256  # Tokens per step. It bounds the step's temporary memory and does not change any result.
CPU_MIXED_CHUNK = 32  # Beside other requests, whose next token waits for it. A CPU prefills no faster in larger ones.
MAX_RUNNING = 64  # Requests in one step.
GPU_SLOTS = 8192  # At most, by default: a GPU commits the whole cache at once, and some models allow 16 GB of it.
GPU_WINDOWS = 16  # A GPU's windowed layers have room for so many requests' windows, at most.
MAX_WINDOWED_DRAFTS = 1024  # Draft tokens in a step, which need room beside those windows.
SINKS = 4  # As in the StreamingLLM paper.
MIN_WINDOW, DEFAULT_WINDOW = 2 * SINKS, 4096

Window = int | Literal["auto"] | None


class Limits:
    def __init__(
        self, manifest: Manifest, is_cpu: bool, cache_slots: int | None, window: Window, max_buffer: int = 2**31
    ) -> None:
        """`max_buffer` is the bytes that a GPU takes in one buffer, as a layer's cache is."""
        if cache_slots is not None and cache_slots < 1:
            raise IngotError(f"cache_slots is {cache_slots}, but must be at least 1.")
        self._context = manifest.max_tokens
        shape = manifest.shape
        sliding = None if shape.has_mixed_windows else shape.sliding_window  # That of every layer.
        largest = min(self._context, cache_slots or self._context)
        spare = PREFILL_CHUNK if window else 0  # A chunk's first tokens still attend to what its last ones evict.
        in_buffer = max_buffer // max(map(manifest.token_bytes, shape.caches)) // PAGE * PAGE - spare
        size = min(largest, DEFAULT_WINDOW, largest if is_cpu else in_buffer) if window == "auto" else window
        if size is not None and not (isinstance(size, Integral) and MIN_WINDOW <= size <= largest):
            raise IngotError(
                f"The window is {size!r}, but must be from {MIN_WINDOW} to {largest} tokens, which is what the"
                f" {'model' if largest == self._context else 'cache (--cache-slots)'} holds."
            )
        # A model whose own sliding window is shorter than ours would never look back as far as the sinks.
        self.max_sinks = int(size) * 3 // 4 if size and size <= (sliding or size) else 0
        self.window = int(min(size, sliding or size)) if size else None
        self.attention_window = self.window or sliding  # The most tokens that one token attends to.
        affordable = host_memory() // 4 // manifest.slot_bytes
        if is_cpu:
            # A context that memory cannot hold is cut down, so that a long prompt is refused and kills nothing.
            size_of = manifest.read_bytes if shape.has_mixed_windows else lambda tokens: tokens * manifest.slot_bytes
            fitting = bisect(range(1, self._context + 1), whole_memory() // 2, key=size_of)
            one_sequence = self.window or max(fitting, 1)
            default_slots = max(one_sequence, min(4 * one_sequence, affordable))
        else:
            default_slots = 2 * self.window if self.window else min(self._context, GPU_SLOTS)
            default_slots = max(min(default_slots, in_buffer), self.window or 1)
        self.slots: int = cache_slots or default_slots
        self.capacity = self.slots + spare
        # Cached prefixes are evicted once this many slots are in use. On a CPU, a slot takes memory when first written.
        self.soft_capacity = min(self.capacity, affordable) if is_cpu and not cache_slots else self.capacity
        self.mixed_chunk = CPU_MIXED_CHUNK if is_cpu else PREFILL_CHUNK
        self.max_tokens = min(self._context, self.slots)
        self.per_sequence = self.window or self.max_tokens  # The most slots that a sequence holds between steps.
        # The model's own window, if a sequence can outgrow it. Its layers then have slots of their own.
        self.layer_window = shape.sliding_window if (shape.sliding_window or 0) < self.per_sequence else None
        self.window_capacity, self.max_running, self.max_drafts = self.capacity, MAX_RUNNING, self.capacity
        windows = MAX_RUNNING if is_cpu else GPU_WINDOWS
        enough = windows * (self.layer_window or self.capacity) + PREFILL_CHUNK + MAX_WINDOWED_DRAFTS
        if enough < self.capacity:
            self.window_capacity, self.max_running, self.max_drafts = enough, windows, MAX_WINDOWED_DRAFTS
        self.long_after = shape.long_after if (shape.long_after or 0) < self.per_sequence else None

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
                f" {self.window} can keep {self.max_sinks}. Shorten it, or raise --window."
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
            holder, advice = ("cache", ", raise --cache-slots") if self.max_tokens < self._context else ("model", "")
            raise PromptTooLong(
                f"The prompt has {'over ' if is_part else ''}{length} tokens, but the {holder} holds {self.max_tokens}."
                f" Shorten it{advice}, start a new chat, or let old tokens be evicted with --window"
                " (streaming_llm=True in LanguageModel)."
            )
        return self.max_tokens - length + 1
