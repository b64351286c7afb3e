"""Counts what this process asks of Vulkan, through a driver that passes each call on to lavapipe."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.gpu.counting import CountingDriver, compile_library
from runtime.system.errors import IngotError

_DRIVER_MANIFESTS = Path("/usr/share/vulkan/icd.d")


class CountingLavapipe(CountingDriver):
    """Becomes this process's only Vulkan driver. Make one before IREE first looks for a device, and keep it."""

    def __init__(self) -> None:
        if not (found := sorted(_DRIVER_MANIFESTS.glob("lvp_icd*.json"))):
            raise IngotError("Counting Vulkan's calls needs lavapipe (on Debian, mesa-vulkan-drivers).")
        self._folder = tempfile.TemporaryDirectory()  # Vulkan's loader reads it whenever an instance is made.
        library = Path(self._folder.name, "vulkan_calls.so")
        compile_library(Path(__file__).with_suffix(".c"), library, "-Wl,--no-as-needed", "-lvulkan_lvp", "-ldl")
        super().__init__(library)
        manifest = json.loads(found[0].read_text())
        manifest["ICD"]["library_path"] = str(library)
        library.with_suffix(".json").write_text(json.dumps(manifest))
        os.environ["VK_DRIVER_FILES"] = str(library.with_suffix(".json"))
