"""What a build holds and how its step is called: the contract between the builder and the runtime."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.format.records import restore
from runtime.format.sampling_ranges import check_defaults
from runtime.format.sparsity import Skipping, Thresholds
from runtime.format.spec import ModelSpec
from runtime.format.split import Placement, Segment, Shard, Split, whole_step
from runtime.system.digests import Digest, find_mismatch
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, check_size, parse_json, user_path
from runtime.system.hardware import DRIVERS, Hardware, addresses_of, find_device, find_devices

FORMAT_VERSION, SPLIT_VERSION = 1, 2  # A build has the second only if it is split.
MANIFEST_FILE = "manifest.json"
MODULE_FILE = "model.vmfb"
SHARD_FILE = "model.{}.vmfb"  # The module of each later shard.
WEIGHTS_FILES = {"irpa": "weights.irpa", "safetensors": "weights.safetensors"}  # A build has one of them.
TOKENIZER_FILE = "tokenizer.json"
ANSWER_FILE = "answer.json"
DRAFT_FILES = ("draft.vmfb", "draft.irpa", "draft.json")  # The module, its weights, and its vocabulary.
THRESHOLDS_FILE = "calibrated_thresholds.json"  # As it was given,
PRUNING_FILE = "expert_pruning.json"  # likewise,
RULES_FILE = "rules.irpa"  # and both as the module reads them.
SMOOTHING_FILE = "smoothing.irpa"  # The factors on keys and queries, for an int8 cache.
ALLOCATION_FILE, PICTURE_FILE = "expert_bits.json", "expert_bits.svg"
GENERAL_ENTRY, DECODE_ENTRY, DRAFT_ENTRY = "run_initialize", "run_forward", "run_draft"
PREFILL_ENTRY, FEW_TOKENS = "run_prefill", 32  # A fast GPU build has that entry point, for longer chunks.
PARAMETER_SCOPE = "model"
_MAX_BYTES = 32_000_000
_REPLACE = "Copy the build afresh, or export the model again."

# A layer's cache is `[pages, 2 * kv_heads, PAGE, head_dim]`, keys before values, flattened to rows of `head_dim`.
# Neighbouring slots of one head are neighbours in memory, and no stride depends on the capacity. In int8, each head's
# `[PAGE, head_dim]` codes are followed by an f32 scale for each row.
PAGE = 32
# A CPU's step is told that its caches and `read_slots` have this length, and reads on through their real one. With no
# size that varies, IREE records a decode step's commands once and not at every call.
NOMINAL_LENGTH = 2
LONG_TEXT = 2**30  # Added to the positions of a text that takes LongRoPE's long frequencies.
EMPTY_STATE = -1  # In place of a row of recurrent states, at a text's start.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
MIXED = "mixed"  # The quantization of a build whose Linears each have their own format: chosen, or a checkpoint's.


def weight_format(quantization: str, precision: str) -> str:
    """Return the name of the format that the layers' weights are stored in, or MIXED."""
    return precision if quantization == "none" else quantization


def usual_format(quantization: str, precision: str) -> str:
    """Return the format of a Linear for which nothing else is chosen, such as a draft head's."""
    return "int4" if quantization == MIXED else weight_format(quantization, precision)


def table_format(quantization: str, precision: str) -> str:
    """Return the usual format of the embedding and the LM head, which with tenants they always have."""
    return precision if quantization == "none" else "int8"


def cache_row(head_dim: int, cache_type: str) -> tuple[int, str]:
    """Return the width and the element of a KV cache's rows. In int8 they only measure its size."""
    return (head_dim // 4 + 1, "i32") if cache_type == "int8" else (head_dim, cache_type)


def rules_file(given: Path, usual_name: str = THRESHOLDS_FILE) -> Path:
    """Return the file of thresholds or pruning rules. A folder stands for the file of the usual name in it."""
    path = user_path(given)
    return path / usual_name if path.is_dir() else path


def _checksum(fields: dict[str, object]) -> str:
    """Hash the fields as stored, so that the result still holds when a later version knows more of them."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Column(IntEnum):
    """A column of the step's token metadata, i32. A token attends to two spans of `read_slots`, itself last."""

    TOKEN = 0
    POSITION = 1  # Counts every earlier token of the sequence, evicted or not. It may have LONG_TEXT added.
    WRITE_SLOT = 2
    START = 3
    LENGTH = 4
    TAIL_START = 5  # The tail is the recent tokens after an eviction, or a draft node's path from its root.
    TAIL_LENGTH = 6
    SINKS = 7  # The first slots read, which the token sees from its rank among what it reads, not from its position.


class Transition(IntEnum):
    """A column of a hybrid's transitions, i32. They tell each token's rows in the pool of recurrent states.

    A run is a chunk with its draft tokens. Its tokens go in order, and it reads no row that another run writes.
    """

    SOURCE = 0  # The state before the token, or EMPTY_STATE.
    TARGET = 1  # The state after it.
    LOADS = 2  # 0 if the source is the last token's target, which a GPU still has in its registers.
    STORES = 3  # 0 if the next token overwrites the target.
    RUN_LENGTH = 4  # At a run's first token. Else it is 0.


@dataclass(frozen=True)
class CacheShape:
    """One layer's KV cache. A windowed one has slots of its own, and fewer."""

    kv_heads: int
    head_dim: int
    is_windowed: bool

    def of(self, slots: int, cache_type: str) -> tuple[int, int, str]:
        """Return its rows, their width and their element. `slots` must fill whole pages."""
        return slots * 2 * self.kv_heads, *cache_row(self.head_dim, cache_type)

    def token_bytes(self, cache_type: str) -> int:
        rows, width, element = self.of(1, cache_type)
        return rows * width * (2 if element == "f16" else 4)


@dataclass(frozen=True)
class Shape:
    """The sizes that the runtime needs to allocate a model's KV cache and to check a batch."""

    layers: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    sliding_window: int | None
    hidden_size: int
    by_layer: list[CacheShape] = field(default_factory=list)  # Each cache, unless all the layers have one alike.
    long_after: int | None = None  # With LongRoPE, a text of more tokens is a long one.
    has_sink_logits: bool = False
    recurrent_sizes: list[int] = field(default_factory=list)  # Of a hybrid: the f32 numbers of each layer's state.

    @cached_property
    def caches(self) -> list[CacheShape]:
        return self.by_layer or [CacheShape(self.kv_heads, self.head_dim, bool(self.sliding_window))] * self.layers

    @cached_property
    def has_mixed_windows(self) -> bool:
        return len({each.is_windowed for each in self.caches}) > 1


@dataclass(frozen=True)
class TextSettings:
    chat_template: str | None
    special_tokens: dict[str, str]  # What the template may name, such as `bos_token`.
    stop_tokens: list[int]
    system_prompt: str | None
    sampling: dict[str, float] = field(default_factory=dict)  # The model's defaults, by the names of `Sampling`.

    def __post_init__(self) -> None:
        try:
            check_defaults(self.sampling)
        except IngotError as error:  # The readers of manifests and deltas name the file.
            raise ValueError(str(error).removesuffix(".")) from None


@dataclass(frozen=True)
class Base:
    """The base model of a build with tenants, which each delta is checked against."""

    name: str
    config: dict[str, Any]  # From `ModelSpec.to_config`.
    fingerprint: str | None  # Of the weights, unless they are random.
    sample: list[float] | None  # Of the embedding, likewise.
    tables_fingerprint: str | None = None  # Of the embedding, head, norms and biases. Builds of 0.1.0 have none.

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_config(self.config)


@dataclass(frozen=True)
class DraftInfo:
    """A build's draft: a head that reads the model's hidden states, or a small model of its own."""

    name: str
    revision: str | None
    shape: Shape  # Its window is how far it looks back.
    parameters: dict[str, int]
    is_head: bool = True
    taps: list[int] = field(default_factory=list)  # The layers whose inputs it reads, in place of the final states.
    row: str | None = None  # A small model's name in the model map.


@dataclass(frozen=True)
class Pooling:
    """How an embedding model makes one vector of a text's hidden states, in the words of sentence-transformers."""

    modes: list[str]  # Their results are joined.
    normalize: bool
    max_tokens: int | None = None
    prompt: str = ""  # It goes before every text.
    uses_chat_template: bool = False  # If so a text is a user's message, and the prompt a system message.
    truncate_dim: int | None = None


@dataclass(frozen=True)
class Manifest:
    model: str
    revision: str | None
    random_weights: bool
    quantization: str
    precision: str
    backend: str  # This, the target and its features are the first shard's.
    target: str
    machine: str | None  # With `cpu_features`, what a CPU must have.
    cpu_features: list[str]
    toolchain: dict[str, str]
    parts: list[str]  # The entries of its cache that it was put together from. It runs without them.
    max_tokens: int
    shape: Shape
    text: TextSettings
    files: dict[str, Digest]
    parameters: dict[str, int]  # The bytes of each that the module reads.
    tenants: int = 0  # How many it has room for.
    base: Base | None = None  # If it has room for any.
    draft: DraftInfo | None = None
    thresholds: Thresholds | None = None
    calibration: str | None = None  # The name of the text's file, auto or builtin.
    bits: float | None = None  # The budget that was given,
    bits_per_weight: float | None = None  # and what the weight file has in all.
    imported: str | None = None  # The kind of checkpoint, if it was quantized already.
    formats: dict[str, str] = field(default_factory=dict)  # By matrix. One that is left out has the usual.
    expert_bits: float | None = None  # The budget that was given,
    expert_allocation: str | None = None  # and the name of the file or folder.
    expert_rule: str | None = None  # By which the budget was spent.
    skipping: Skipping | None = None
    is_mix: bool = False  # Whether its int4 is the default mix, in which some matrices are wider.
    # What a GPU must have. A build with any has the fast kernels, and is called as `docs/step.md` tells for those.
    gpu_features: list[str] = field(default_factory=list)
    pooling: Pooling | None = None  # Of an embedding model.
    kv_cache: str | None = None  # int8, unless the cache has the build's precision.
    has_given_template: bool = False  # Whether --chat-template replaced the model's own.
    default_draft: str | None = None  # The name of the draft that it would have with no --draft.
    split: Split | None = None
    # Set by `load`. The kernels trust the shape, so a changed manifest could crash them.
    checksum: str = ""
    is_unchanged: bool = False

    def save(self, folder: Path) -> None:
        fields = {"format_version": SPLIT_VERSION if self.split else FORMAT_VERSION, **asdict(self)}
        del fields["checksum"], fields["is_unchanged"]
        fields["checksum"] = _checksum(fields)
        (folder / MANIFEST_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Read a manifest, which tells what a build is and needs. Nothing may run before `verify`."""
        path = folder / MANIFEST_FILE
        if not os.path.lexists(folder):
            raise BadFile(f"There is no folder {folder}. Check its path.")
        if not path.is_file():
            raise BadFile(f"{folder} is not a build: it has no {MANIFEST_FILE}. `ingot pull` makes one.")
        check_size(path, _MAX_BYTES, f"so it is damaged, or not Ingot's. {_REPLACE}")
        try:
            fields = parse_json(path.read_bytes())
            stated = fields.pop("checksum", None)
            checksum = _checksum(fields)
            if (version := fields.pop("format_version")) not in (FORMAT_VERSION, SPLIT_VERSION):
                raise BadFile(f"{path} has build format {version!r}, which this Ingot does not know. Upgrade Ingot.")
            manifest: Manifest = restore(cls, fields | {"checksum": checksum, "is_unchanged": stated == checksum})
            for each in manifest.shards:
                names = [each.target, each.machine or "", *each.cpu_features, *each.gpu_features]
                if each.backend not in DRIVERS or not all(name.isprintable() and len(name) <= 100 for name in names):
                    raise ValueError("it names no known target")
            if manifest.split:
                manifest.split.check()
            if not all(re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII) for name in manifest.files):
                raise ValueError("it lists a file that no build has")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadFile(f"{path} is damaged, or not Ingot's ({error}). {_REPLACE}") from error
        return manifest

    def verify(self, folder: Path) -> None:
        """Refuse a build unless it is, to the bit, what the export made."""
        if not self.is_unchanged:
            raise BadFile(f"{folder / MANIFEST_FILE} has been changed since it was built. {_REPLACE}")
        if fault := find_mismatch(folder, self.files):
            raise BadFile(f"{fault}: it is not the file that this {MANIFEST_FILE} was built with. {_REPLACE}")

    @cached_property
    def shards(self) -> list[Shard]:
        if self.split:
            return self.split.shards
        caches = [*range(len(self.shape.caches) + len(self.shape.recurrent_sizes))]
        target = self.backend, self.target, self.machine, self.cpu_features, self.gpu_features
        return [Shard(*target, MODULE_FILE, self.parameters, caches)]

    @cached_property
    def segments(self) -> list[Segment]:
        if self.split:
            return self.split.segments
        shape, buffers = self.shape, len(self.base.spec.delta_buffers) if self.base else 0
        counts = len(self.shards[0].caches), buffers, len(self.taps)
        kinds = self.has_stats, shape.has_mixed_windows, bool(shape.recurrent_sizes)
        return [whole_step((shape.vocab_size, shape.hidden_size), *counts, *kinds)]

    @property
    def placement(self) -> Placement:
        return self.split.placement if self.split else Placement([self.backend], [self.shape.layers])

    @property
    def uses_cpu(self) -> bool:
        return any(each.is_cpu for each in self.shards)

    @property
    def uses_gpu(self) -> bool:
        return not all(each.is_cpu for each in self.shards)

    def find_devices(self, address: str | None) -> list[Hardware]:
        """Return each shard's device: those at `address`, or else the default ones."""
        return self.placement.of_shards(find_devices(self.placement.backends, address), find_device("cpu", None))

    def address(self, devices: Sequence[Hardware]) -> str:
        """Undo `find_devices`."""
        return addresses_of(devices[each] for each in self.placement.range_shards)

    def mismatch(self, devices: Sequence[Hardware]) -> str | None:
        """Return why these devices, one for each shard, cannot run the build, or None."""
        return next(filter(None, map(Shard.mismatch, self.shards, devices)), None)

    def shard_bytes(self, shard: int) -> int:
        """Return the bytes of the weights on a shard's device."""
        draft = self.draft.parameters if self.draft and shard == self.placement.draft_shard else {}
        return sum(self.shards[shard].parameters.values()) + sum(draft.values())

    @property
    def external_weights(self) -> str:
        """The kind of file that the weights are in, irpa or safetensors."""
        return next((kind for kind, name in WEIGHTS_FILES.items() if name in self.files), "irpa")

    @property
    def has_stats(self) -> bool:
        """Whether the step prunes inputs or experts, and counts them."""
        return RULES_FILE in self.files

    @property
    def taps(self) -> list[int]:
        """The layers whose inputs the step also returns."""
        return self.draft.taps if self.draft else []

    @property
    def cache_type(self) -> str:
        return self.kv_cache or self.precision

    @property
    def size(self) -> int:
        """The bytes of all its files."""
        return sum(each["size"] for each in self.files.values())

    @property
    def weight_bytes(self) -> int:
        return sum(self.parameters.values()) + (sum(self.draft.parameters.values()) if self.draft else 0)

    @property
    def slot_bytes(self) -> int:
        """The bytes that a token takes in all the caches, for as long as it is within any window."""
        return sum(each.token_bytes(self.cache_type) for each in self.shape.caches)

    @property
    def state_bytes(self) -> int:
        """The bytes of a hybrid's recurrent state, over all layers."""
        return 4 * sum(self.shape.recurrent_sizes)

    def read_bytes(self, context: int) -> int:
        """Return the bytes of the caches that a text of so many tokens needs to go on."""
        window = min(context, self.shape.sliding_window or context)
        tokens = (
            each.token_bytes(self.cache_type) * (window if each.is_windowed else context) for each in self.shape.caches
        )
        return sum(tokens) + self.state_bytes

    @property
    def table_format(self) -> str:
        return table_format(self.quantization, self.precision)

    @property
    def weights_label(self) -> str:
        is_mixed = self.quantization == MIXED
        kind = f"{self.bits_per_weight or 0:.2f} bits" if is_mixed else weight_format(self.quantization, self.precision)
        prefix = "calibrated " * (self.calibration not in (None, "builtin"))
        return prefix + kind + " mix" * self.is_mix + f" from {self.imported}" * bool(self.imported)

    @property
    def label(self) -> str:
        """The build's name in front ends."""
        warning = ", RANDOM WEIGHTS: for benchmarks only" if self.random_weights else ""
        room = f", room for {self.tenants} tenant{'s' * (self.tenants > 1)}" if self.tenants else ""
        draft = f", draft {'head ' * self.draft.is_head}{self.draft.name}" if self.draft else ""
        notes = (
            ", int8 cache" * bool(self.kv_cache)
            + ", sparse" * bool(self.thresholds)
            + ", experts pruned" * bool(self.skipping)
        )
        targets = [f"{each.backend} {each.target}" for each in self.shards]
        where = self.placement.describe([targets[each] for each in self.placement.range_shards])
        return f"{self.model} ({self.weights_label}, {where}{notes}{room}{draft}{warning})"
