"""Asks a GPU's own driver how much of its memory is free, which IREE does not tell."""

import ctypes
import sys
from contextlib import suppress

from runtime.system import vulkan
from runtime.system.hardware import Hardware

CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so"
_HIP_LIBRARY = "amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"


def free(gpu: Hardware) -> int | None:
    """Return the bytes, or else all that the GPU has, if even that is known. A CUDA context must be current."""
    left, total = ctypes.c_size_t(), ctypes.c_size_t()
    answers = ctypes.byref(left), ctypes.byref(total)
    if gpu.backend == "vulkan":
        return vulkan.free_memory(gpu.uuid, is_discrete=gpu.vulkan_type == "discrete-gpu") or gpu.memory
    if gpu.backend == "cuda" and not ctypes.CDLL(CUDA_LIBRARY).cuMemGetInfo_v2(*answers):
        return left.value
    if gpu.backend == "rocm":
        with suppress(OSError):  # IREE may have been told of a library that is not on the path.
            library = ctypes.CDLL(_HIP_LIBRARY)
            if not (library.hipSetDevice(gpu.index) or library.hipMemGetInfo(*answers)):
                return left.value
    return gpu.memory
