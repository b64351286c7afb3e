"""Describes a chat's speed and KV cache, in the words that the terminal and the browser both use."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from runtime import Reply
from runtime.engine.conversation import Conversation


@dataclass
class ReplyTimer:
    """Times a reply that shares its steps with others. A `Reply` counts only the steps that its own reader ran."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def pieces(self, reply: Reply) -> Generator[str, None, None]:
        """Yield the reply's pieces, and count all the time since the one before, unless it waited for room."""
        before = time.perf_counter()
        is_decoding = False
        with closing(reply.pieces()) as pieces:
            for piece in pieces:
                now = time.perf_counter()
                if is_decoding:
                    self.decode_seconds += now - before
                elif not (reply.progress and reply.progress.is_waiting):
                    self.prefill_seconds += now - before
                before = now
                is_decoding = bool(reply.token_ids)
                yield piece


def speed(reply: Reply, timer: ReplyTimer | None = None) -> str:
    timed = timer or reply
    if not (progress := reply.progress):
        return ""
    if progress.is_waiting:
        return "Waiting for another page's reply to end"
    if not (reply.token_ids and timed.prefill_seconds):
        return f"Read {progress.prefilled:,} of {progress.prefilled + progress.uncomputed:,} tokens"
    parts = [f"prefill {progress.prefilled / timed.prefill_seconds:,.0f} tokens/s ({progress.prefilled:,} read)"]
    if reply.steps and timed.decode_seconds:
        decoded = len(reply.token_ids) - 1
        parts.append(f"decode {decoded / timed.decode_seconds:,.1f} tokens/s ({len(reply.token_ids):,} written)")
        if decoded > reply.steps:
            parts.append(f"{decoded / reply.steps:.2f} tokens per step")
    if sparsity := reply.sparsity:
        parts.append(f"sparsity {sparsity.overall:.0%}")
    if (skipped := reply.experts_skipped) is not None:
        parts.append(f"{skipped:.0%} of experts skipped")
    if reply.finish_reason == "length":
        parts.append("cut off at the token limit")
    return ", ".join(parts)


@dataclass(frozen=True)
class CacheUsage:
    size: int
    sinks: int = 0
    held: int = 0
    evicted: int = 0
    lost_turns: int = 0  # Those evicted whole.

    @staticmethod
    def of(conversation: Conversation) -> "CacheUsage":
        size = conversation.engine.limits.per_sequence
        progress = conversation.reply.progress if conversation.reply else None
        if not progress:
            return CacheUsage(size)
        evicted = progress.evicted + conversation.layout.skipped_tokens
        return CacheUsage(size, progress.sinks, progress.held, evicted, conversation.kept()[1::2].count(0))

    def __str__(self) -> str:
        text = f"cache {self.held:,} of {self.size:,} tokens"
        if self.evicted:
            text += f", {self.evicted:,} evicted"
        if self.lost_turns:
            text += f" (the first {'turn' if self.lost_turns == 1 else f'{self.lost_turns:,} turns'})"
        return text


def thought_label(thought: str, is_thinking: bool = False) -> str:
    """Return what stands for a thought while it is folded."""
    words = len(thought.split())
    return f"{'Thinking:' if is_thinking else 'Thought for'} {words:,} word{'s' * (words != 1)}"


def eviction_label(share_kept: float) -> str:
    return "" if share_kept == 1 else "partly evicted" if share_kept else "evicted"
