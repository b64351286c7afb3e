"""How large an engine's caches are, and how many tokens fit in the memory that its weights leave."""

from bisect import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime.format.layout import round_up
from runtime.format.manifest import PAGE, Manifest
from runtime.system.hardware import host_memory, whole_memory

PREFILL_CHUNK = 256  # Tokens per step. It bounds the step's temporary memory and does not change any result.
MAX_RUNNING = 64  # Requests in one step.
GPU_RUNNING = 16  # A GPU commits its memory at once. Its windowed layers and recurrent states serve at most so many.
MAX_WINDOWED_DRAFTS = 1024  # Draft tokens in a step, which need room beside the requests' windows.
_STATES_PER_REQUEST = 3  # Before a step, after it, and one for a draft token or a snapshot.
FEWEST_STATES = 4
_GPU_SHARE, _GPU_TEMPORARIES = 0.9, 2**28  # Of its free memory, by default, less these bytes for a step.
_UNKNOWN_GPU_ROOM = 2**31


class DeviceMemory(NamedTuple):
    """What a device offers a shard."""

    size: int | None = None  # For its weights and caches. By default, all that a CPU has, and a guess for a GPU.
    max_buffer: int = 2**62  # The bytes that it takes in one buffer, as a layer's cache is.


class Room(NamedTuple):
    """Bytes for the caches."""

    most: int  # That the device can hold beside the weights.
    one_text: int  # That the longest text may take by default,
    all_texts: int  # and that several may take together.

    @staticmethod
    def on_cpu(weights: int, memory: int | None) -> "Room":
        """Weights that take nearly all of the memory are paged, so they leave some however large they are."""
        memory = memory or whole_memory()
        most = max(memory - weights, memory // 8)
        return Room(most, most // 2, min(host_memory() // 4, most // 2))

    @staticmethod
    def on_gpu(weights: int, free: int | None) -> "Room":
        if free is None:
            return Room(2**63, _UNKNOWN_GPU_ROOM, _UNKNOWN_GPU_ROOM // 2)
        most = max(free - weights, 0)
        usual = max(usable_on_gpu(free) - weights, most // 2)
        return Room(most, usual, usual // 2)


def usable_on_gpu(free: int) -> int:
    """Return how much of a GPU's free memory the weights and caches take by default."""
    return int(free * _GPU_SHARE) - _GPU_TEMPORARIES


class ShardCaches:
    """The caches on one device: their bytes for each slot and for each recurrent state, and their room."""

    def __init__(self, manifest: Manifest, index: int, memory: DeviceMemory) -> None:
        shard, shape = manifest.shards[index], manifest.shape
        self.room = (Room.on_cpu if shard.is_cpu else Room.on_gpu)(manifest.shard_bytes(index), memory.size)
        caches = [each for at, each in enumerate(shape.caches) if at in shard.caches]
        sizes = [each.token_bytes(manifest.cache_type) for each in caches]
        states = [4 * each for at, each in enumerate(shape.recurrent_sizes, len(shape.caches)) if at in shard.caches]
        self.windowed_bytes = sum(size for size, each in zip(sizes, caches, strict=True) if each.is_windowed)
        self.slot_bytes, self.state_bytes = sum(sizes) - self.windowed_bytes, sum(states)
        if manifest.draft and index == manifest.placement.draft_shard:
            self.slot_bytes += sum(each.token_bytes(manifest.precision) for each in manifest.draft.shape.caches)
        if shard.is_cpu and ((manifest.draft and manifest.draft.is_head) or manifest.pooling):
            self.slot_bytes += 4 * shape.hidden_size * max(len(manifest.taps), 1)
        self.most_slots = memory.max_buffer // max(sizes, default=1) // PAGE * PAGE
        running, share = MAX_RUNNING if shard.is_cpu else GPU_RUNNING, self.room.all_texts // 2
        self.most_windows, self.most_states = running, _STATES_PER_REQUEST * running
        if shape.has_mixed_windows and self.windowed_bytes:  # Else the slots are what to limit.
            self.most_windows = min(running, max(share // ((shape.sliding_window or 0) * self.windowed_bytes), 1))
        if states:
            fitting = min(share // self.state_bytes, memory.max_buffer // max(states))
            self.most_states = min(self.most_states, max(fitting, FEWEST_STATES))


class CacheSizes:
    """The caches beside the slots, which limit how many requests run at once, and the bytes of them all.

    Every device of a split model has the same slots, so the one with the least room sets their number.
    """

    def __init__(self, manifest: Manifest, memories: Sequence[DeviceMemory]) -> None:
        self._window = manifest.shape.sliding_window or 0
        self.shards = [ShardCaches(manifest, *each) for each in enumerate(memories)]
        self.windows = min(each.most_windows for each in self.shards)
        self.states = min(each.most_states for each in self.shards) if manifest.shape.recurrent_sizes else 0

    @property
    def running_on_states(self) -> int:
        return self.states // _STATES_PER_REQUEST

    def window_capacity(self, capacity: int, longest: int) -> int:
        """Return the slots of the windowed layers. They have their own only if a text can outgrow the window."""
        enough = self.windows * self._window + PREFILL_CHUNK + MAX_WINDOWED_DRAFTS
        return min(enough, capacity) if 0 < self._window < longest else capacity

    def bytes(self, capacity: int, longest: int) -> list[int]:
        """Return the size of each shard's caches with so many slots, of which one text takes up to `longest`."""
        slots, window_slots = (round_up(each, PAGE) for each in (capacity, self.window_capacity(capacity, longest)))
        return [
            slots * each.slot_bytes + window_slots * each.windowed_bytes + self.states * each.state_bytes
            for each in self.shards
        ]

    def fitting(self, room: Callable[[Room], int], most: int, spare: int, longest: int | None = None) -> int:
        """Return how many slots fit beside `spare` more, up to `most`. Without `longest`, they are for one text."""

        def overflows(count: int) -> bool:
            sizes = self.bytes(count + spare, longest or count)
            return any(size > room(each.room) for size, each in zip(sizes, self.shards, strict=True))

        slots = range(1, min(most, *(each.most_slots - spare for each in self.shards)) + 1)
        return bisect(slots, False, key=overflows)
