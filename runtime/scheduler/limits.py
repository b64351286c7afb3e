"""How many tokens an engine holds, and what StreamingLLM keeps of a text that is longer."""

from numbers import Integral
from typing import Literal

from runtime.format.manifest import Manifest
from runtime.system.errors import IngotError, PromptTooLong
from runtime.system.hardware import host_memory, whole_memory

PREFILL_CHUNK = 256  # Tokens per call. It bounds the step's temporary memory and does not change any result.
CPU_SHARED_CHUNK = 32  # Beside other requests, whose next token waits for it. A CPU reads no faster in larger ones.
MOST_RUNNING = 64  # Requests in one step.
GPU_SLOTS = 8192  # At most, by default: a GPU commits the whole cache at once, and some models allow 16 GB of it.
SINKS = 4  # As in the StreamingLLM paper.
SMALLEST_WINDOW = 2 * SINKS
USUAL_WINDOW = 4096

Window = int | Literal["auto"] | None


class Limits:
    def __init__(self, manifest: Manifest, is_cpu: bool, cache_slots: int | None, window: Window) -> None:
        if cache_slots is not None and cache_slots < 1:
            raise IngotError(f"cache_slots is {cache_slots}, but must be at least 1.")
        self._context, sliding = manifest.max_tokens, manifest.shape.sliding_window
        largest = min(self._context, cache_slots or self._context)
        size = min(largest, USUAL_WINDOW) if window == "auto" else window
        if size is not None and not (isinstance(size, Integral) and SMALLEST_WINDOW <= size <= largest):
            raise IngotError(
                f"The window is {size!r}, but must be from {SMALLEST_WINDOW} to {largest} tokens, which is what the"
                f" {'model' if largest == self._context else 'cache (--cache-slots)'} holds."
            )
        # A model that slides by itself over less than the window would never look back as far as the sinks.
        self._has_sinks = bool(size and size <= (sliding or size))
        self.window = int(min(size, sliding or size)) if size else None
        self.reach = self.window or sliding  # The most tokens that one token attends to.
        affordable = host_memory() // 4 // manifest.slot_bytes
        if is_cpu:
            # A context that memory cannot hold is cut down, so that a long prompt is refused and kills nothing.
            one = self.window or min(self._context, max(whole_memory() // 2 // manifest.slot_bytes, 1))
            usual = max(one, min(4 * one, affordable))
        else:
            usual = 2 * self.window if self.window else min(self._context, GPU_SLOTS)
        self.slots: int = cache_slots or usual
        # The first tokens of a chunk still read what its last ones push out of the window.
        self.capacity = self.slots + (PREFILL_CHUNK if self.window else 0)
        # Idle sequences give way once this many slots are in use. On a CPU, a slot takes memory when first written.
        self.kept = min(self.capacity, affordable) if is_cpu and not cache_slots else self.capacity
        self.shared_chunk = CPU_SHARED_CHUNK if is_cpu else PREFILL_CHUNK
        self.max_tokens = min(self._context, self.slots)
        self.per_sequence = self.window or self.max_tokens  # The most slots that one holds between calls.

    def sinks(self, system_tokens: int = 0, is_part: bool = False) -> int:
        """How many of a text's first tokens are never evicted."""
        if not (self.window and self._has_sinks):
            return 0
        if system_tokens > (most := self.window * 3 // 4):
            raise IngotError(
                f"The system prompt takes {'over ' * is_part}{system_tokens} tokens, but a window of {self.window} can"
                f" keep {most}. Shorten it, or raise --window."
            )
        return max(SINKS, system_tokens)

    def recent(self, sinks: int) -> int:
        """How many of a text's last tokens are kept."""
        return self.per_sequence - sinks

    def room(self, length: int, is_part: bool = False) -> int:
        """How many tokens can be drawn after so many. The last one is never read, so it needs no slot."""
        if self.window:
            return self._context  # A model that loops must end by itself.
        if length > self.max_tokens:
            limited = self.max_tokens < self._context
            raise PromptTooLong(
                f"The prompt has {'over ' * is_part}{length} tokens, but the {'cache' if limited else 'model'} holds"
                f" {self.max_tokens}. Shorten it{', raise --cache-slots' * limited}, start a new chat, or let old"
                " tokens be evicted with --window (streaming_llm=True in LanguageModel)."
            )
        return self.max_tokens - length + 1
