"""Checks that a build will fit on the disk and in memory, before the long work starts."""

import math
import shutil
from pathlib import Path

from aot.cache.store import MORE_ROOM
from aot.checkpoint.source import CheckpointSource
from aot.model.decoder import Decoder
from aot.progress import say
from aot.targets import Target
from runtime.format.layout import BLOCK_ROWS, GROUP
from runtime.format.manifest import CacheShape
from runtime.system import hardware
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError

_TYPICAL_CONTEXT = 4096
_SPARE_BYTES = 50 * 2**20  # For the MLIR, the vmfb and the tokenizer.


def check_memory(model: Decoder, target: Target, max_tokens: int) -> None:
    """Warn if the build would not run here. That is no error, since it may be for another machine."""
    device = next(iter(hardware.devices(target.backend)), None)
    memory, owner = (device.memory, device.address) if device and device.memory else (hardware.host_memory(), "cpu")
    tokens = min(max_tokens, _TYPICAL_CONTEXT)
    caches = (CacheShape(each.num_kv_heads, each.head_dim, False) for each in model.spec.cached_layers.values())
    needed = sum(model.sizes.values()) + tokens * sum(each.token_bytes(model.cache_type) for each in caches)
    if needed > memory:
        say(
            f"warning: with a cache of {tokens} tokens this build needs {readable_size(needed)} of memory to run,"
            f" and {owner} here has {readable_size(memory)}. Use int4, a smaller model, or fewer --cache-slots."
        )


def check_disk(model: Decoder, folder: Path, source: CheckpointSource | None, copies: int = 1) -> None:
    """Refuse a build whose packed weights do not fit. Only warn about a download, whose size is an estimate."""
    saved = sum(path.stat().st_size for path in folder.glob("*.safetensors"))  # By a calibration that was stopped.
    needed = copies * sum(model.sizes.values()) + _SPARE_BYTES - saved
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise IngotError(
            f"This build needs {readable_size(needed)} of disk, and the cache's has {readable_size(free)} free."
            f" {MORE_ROOM}"
        )
    if source and source.revision and not source.gguf:
        blocks = (math.prod(each.blocks) for each in model.matrices.values())
        download = 2 * BLOCK_ROWS * GROUP * sum(blocks) - sum(path.stat().st_size for path in source.folder.iterdir())
        is_same_disk = folder.stat().st_dev == source.folder.stat().st_dev
        left = shutil.disk_usage(source.folder).free - (needed if is_same_disk else 0)
        if download > left:
            say(
                f"warning: the download is about {readable_size(download)}, and only {readable_size(left)} of disk is"
                " left for it. Make room, or set HF_HOME to a folder on another disk."
            )
