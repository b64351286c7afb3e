"""Asks a GPU's own driver how much of its memory is free, which IREE does not tell."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from runtime.system import vulkan
from runtime.system.hardware import Hardware, host_memory

CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so"
_HIP_LIBRARY = "amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"


def free_before_opening(gpu: Hardware) -> int:
    """Do as `free`, from any thread. A device that tells nothing, or is in software, gets half of the host's memory."""
    if gpu.is_software:
        return host_memory() // 2
    with _cuda_context(gpu.index) if gpu.backend == "cuda" else nullcontext():
        return free(gpu) or host_memory() // 2


@contextmanager
def _cuda_context(index: int) -> Iterator[None]:
    """Make a context current for a while. It takes some hundreds of MB, as the engine's will."""
    library, device, context, before = ctypes.CDLL(CUDA_LIBRARY), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(before))
    library.cuDeviceGet(ctypes.byref(device), index)
    with ExitStack() as stack:
        if not library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
            stack.callback(library.cuDevicePrimaryCtxRelease, device)
            stack.callback(library.cuCtxSetCurrent, before)
            library.cuCtxSetCurrent(context)
        yield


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
