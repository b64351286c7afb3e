"""A chat's speed and cache, in the words that the terminal and the browser both use."""

from dataclasses import dataclass

from runtime import Reply
from runtime.conversation import Conversation


def speed(reply: Reply) -> str:
    if not (progress := reply.progress):
        return ""
    if progress.is_waiting:
        return "Waiting for another page's reply to end"
    if not (reply.token_ids and reply.prefill_seconds):
        return f"Read {progress.read:,} of {progress.read + progress.unread:,} tokens"
    parts = [f"prefill {progress.read / reply.prefill_seconds:,.0f} tokens/s ({progress.read:,} read)"]
    if reply.steps and reply.decode_seconds:
        decoded = len(reply.token_ids) - 1
        parts.append(f"decode {decoded / reply.decode_seconds:,.1f} tokens/s ({len(reply.token_ids):,} written)")
        parts += [f"{decoded / reply.steps:.2f} tokens per step"] * (decoded > reply.steps)
    if sparsity := reply.sparsity:
        parts.append(f"sparsity {sparsity.overall:.0%}")
    if (skipped := reply.experts_skipped) is not None:
        parts.append(f"{skipped:.0%} of experts skipped")
    return ", ".join(parts + ["cut off at the token limit"] * (reply.finish_reason == "length"))


@dataclass(frozen=True)
class Gauge:
    size: int
    sinks: int = 0
    held: int = 0
    evicted: int = 0
    lost_turns: int = 0  # Those evicted whole.

    @staticmethod
    def of(conversation: Conversation) -> "Gauge":
        size, reply = conversation.engine.limits.per_sequence, conversation.reply
        if not (reply and (progress := reply.progress)):
            return Gauge(size)
        return Gauge(size, progress.sinks, progress.held, progress.evicted, conversation.kept()[1::2].count(0))

    def __str__(self) -> str:
        text = f"cache {self.held:,} of {self.size:,} tokens"
        if self.evicted:
            text += f", {self.evicted:,} evicted"
        if self.lost_turns:
            text += f" (the first {'turn' if self.lost_turns == 1 else f'{self.lost_turns:,} turns'})"
        return text


def fate(share_kept: float) -> str:
    """Of one message."""
    return "" if share_kept == 1 else "partly evicted" if share_kept else "evicted"
