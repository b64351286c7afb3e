"""How large an engine's caches are, and how many tokens fit in the memory that its weights leave."""

from bisect import bisect
from typing import NamedTuple

from runtime.format.layout import round_up
from runtime.format.manifest import PAGE, Manifest
from runtime.system.hardware import host_memory, whole_memory

PREFILL_CHUNK = 256  # Tokens per step. It bounds the step's temporary memory and does not change any result.
MAX_RUNNING = 64  # Requests in one step.
GPU_RUNNING = 16  # A GPU commits its memory at once. Its windowed layers and recurrent states serve at most so many.
MAX_WINDOWED_DRAFTS = 1024  # Draft tokens in a step, which need room beside the requests' windows.
_STATES_PER_REQUEST = 3  # Before a step, after it, and one for a draft token or a snapshot.
_FEWEST_STATES = 4
_GPU_SHARE, _GPU_TEMPORARIES = 0.9, 2**28  # Of its free memory, by default, less these bytes for a step.
_UNKNOWN_GPU_ROOM = 2**31


class Room(NamedTuple):
    """Bytes for the caches."""

    most: int  # That the device can hold beside the weights.
    one_text: int  # That the longest text may take by default,
    all_texts: int  # and that several may take together.

    @staticmethod
    def on_cpu(manifest: Manifest, memory: int | None = None) -> "Room":
        """Weights that take nearly all of the memory are paged, so they leave some however large they are."""
        memory = memory or whole_memory()
        most = max(memory - manifest.weight_bytes, memory // 8)
        return Room(most, most // 2, min(host_memory() // 4, most // 2))

    @staticmethod
    def on_gpu(manifest: Manifest, free: int | None) -> "Room":
        """`free` is None if the driver does not tell."""
        if free is None:
            return Room(2**63, _UNKNOWN_GPU_ROOM, _UNKNOWN_GPU_ROOM // 2)
        most = max(free - manifest.weight_bytes, 0)
        usual = max(int(free * _GPU_SHARE) - manifest.weight_bytes - _GPU_TEMPORARIES, most // 2)
        return Room(most, usual, usual // 2)


class CacheSizes:
    """The caches beside the slots, which limit how many requests run at once, and the bytes of them all."""

    def __init__(self, manifest: Manifest, is_cpu: bool, room: Room, max_buffer: int) -> None:
        shape, self._window = manifest.shape, manifest.shape.sliding_window or 0
        self._windowed_bytes = sum(each.token_bytes(manifest.cache_type) for each in shape.caches if each.is_windowed)
        self._slot_bytes = manifest.slot_bytes - self._windowed_bytes
        if manifest.draft:
            self._slot_bytes += sum(each.token_bytes(manifest.precision) for each in manifest.draft.shape.caches)
        if is_cpu and ((manifest.draft and manifest.draft.is_head) or manifest.pooling):
            self._slot_bytes += 4 * shape.hidden_size * max(len(manifest.taps), 1)
        self.in_buffer = (
            max_buffer // max(each.token_bytes(manifest.cache_type) for each in shape.caches) // PAGE * PAGE
        )
        most, share = MAX_RUNNING if is_cpu else GPU_RUNNING, room.all_texts // 2
        self.windows = min(most, max(share // max(self._window * self._windowed_bytes, 1), 1))
        if not shape.has_mixed_windows:  # The windows are all that there is, so the slots are what to limit.
            self.windows = most
        self.states = 0
        if shape.recurrent_sizes:
            fitting = min(share // manifest.state_bytes, max_buffer // (4 * max(shape.recurrent_sizes)))
            self.states = min(_STATES_PER_REQUEST * most, max(fitting, _FEWEST_STATES))
        self._state_bytes = self.states * manifest.state_bytes

    @property
    def running_on_states(self) -> int:
        return self.states // _STATES_PER_REQUEST

    def window_capacity(self, capacity: int, longest: int) -> int:
        """Return the slots of the windowed layers. They have their own only if a text can outgrow the window."""
        enough = self.windows * self._window + PREFILL_CHUNK + MAX_WINDOWED_DRAFTS
        return min(enough, capacity) if 0 < self._window < longest else capacity

    def bytes(self, capacity: int, longest: int) -> int:
        """Return the size of all caches with so many slots, of which one text takes up to `longest`."""
        slots, window_slots = (round_up(each, PAGE) for each in (capacity, self.window_capacity(capacity, longest)))
        return slots * self._slot_bytes + window_slots * self._windowed_bytes + self._state_bytes

    def fitting(self, memory: int, most: int, spare: int, longest: int | None = None) -> int:
        """Return how many slots fit beside `spare` more, up to `most`. Without `longest`, they are for one text."""
        slots = range(1, min(most, self.in_buffer - spare) + 1)
        return bisect(slots, memory, key=lambda count: self.bytes(count + spare, longest or count))
