"""Environment variables that make the compiler and lavapipe use less processor time, in every process of a run."""

import json
import shlex
import shutil
import subprocess
from ctypes.util import find_library
from importlib.metadata import distribution
from pathlib import Path

COMPILER = Path(distribution("iree-base-compiler").locate_file("iree/compiler/_mlir_libs/iree-compile"))


def lean_compiler(folder):
    """Return variables under which the compiler runs on one thread, with mimalloc if that is installed.

    It writes the same bytes. Its threads cost time in locks, and gain none while other workers keep the cores busy.
    """
    allocator = find_library("mimalloc")
    preload = f"LD_PRELOAD={allocator} " if allocator else ""
    script = folder / COMPILER.name
    script.write_text(f'#!/bin/sh\n{preload}exec {shlex.quote(str(COMPILER))} --mlir-disable-threading "$@"\n')
    script.chmod(0o755)
    (folder / "iree-lld").symlink_to(COMPILER.with_name("iree-lld"))  # Ingot looks for it beside the compiler.
    return {"IREE_TOOL_PATH": str(folder)}


def quiet_lavapipe(folder):
    """Return variables that put quiet_lavapipe.c in lavapipe's place, or none without lavapipe or a C compiler."""
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not (manifests and find_library("vulkan_lvp") and shutil.which("cc")):
        return {}
    source = Path(__file__).with_name("quiet_lavapipe.c")
    library = folder / "quiet_lavapipe.so"
    command = ["cc", "-shared", "-fPIC", "-o", library, source, "-Wl,--no-as-needed", "-lvulkan_lvp", "-ldl"]
    subprocess.run(command, check=True)
    manifest = json.loads(manifests[0].read_text())
    manifest["ICD"]["library_path"] = str(library)
    library.with_suffix(".json").write_text(json.dumps(manifest))
    return {"VK_ADD_DRIVER_FILES": str(library.with_suffix(".json")), "VK_LOADER_DRIVERS_DISABLE": "lvp_icd*"}
