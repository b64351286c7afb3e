"""A Vulkan device's limits and features. IREE tells few of them, so they are asked of the Vulkan loader itself."""

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

SUBGROUP_SIZES = (4, 8, 16, 32)  # That there are kernels for. A device with larger subgroups takes the last.
COOPERATIVE_SIZES = {32: 16, 8: 8}  # The cooperative matrices that there are kernels for, by the subgroup's size.
SHARED_MEMORY, THREADS = 32768, 256  # That a workgroup of those kernels may take.
INT8_DOT = "int8-dot"

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION = 1 << 22 | 3 << 12
_SHUFFLES, _COMPUTE_STAGE, _DEVICE_LOCAL = 0x10, 0x20, 0x1
_F16_BY_F16_INTO_F32 = (0, 0, 1, 1, 0, 3)  # The four types, no saturation, and a subgroup's scope.


class Capabilities(NamedTuple):
    max_binding: int  # maxStorageBufferRange, in bytes. It does not bind a kernel that is given addresses.
    max_allocation: int
    subgroup: int = 0  # The least size, if the device has all that the fast kernels need.
    cooperative: int = 0  # The size of its matrices, if there are kernels for them.
    has_fast_dots: bool = False  # Every device takes packed dots, but some imitate them, more slowly than floats.

    @property
    def features(self) -> frozenset[str]:
        sizes = [each for each in SUBGROUP_SIZES if each <= self.subgroup]
        return frozenset(name for size in sizes for name in target_features(size, self.cooperative))

    @property
    def best_target(self) -> str | None:
        is_worth_it = self.subgroup and self.has_fast_dots
        return target_name(min(self.subgroup, SUBGROUP_SIZES[-1]), self.cooperative) if is_worth_it else None


def target_name(subgroup: int, cooperative: int = 0) -> str:
    return f"subgroup{subgroup}" + f"-coop{cooperative}" * bool(cooperative)


def target_features(subgroup: int, cooperative: int = 0) -> tuple[str, ...]:
    return INT8_DOT, *target_name(subgroup, cooperative).split("-")


class _Structure:
    """One of Vulkan's structures, of which we need few fields. Offsets are those of a 64-bit machine."""

    def __init__(self, kind: int, size: int, following: "_Structure | None" = None) -> None:
        self.memory, self._following = ctypes.create_string_buffer(size), following
        struct.pack_into("IP", self.memory, 0, kind, ctypes.addressof(following.memory) if following else 0)

    def read(self, offset: int, kind: str = "I") -> int:
        number: int = struct.unpack_from(kind, self.memory, offset)[0]
        return number


def capabilities(has_matrices: set[str]) -> dict[str, Capabilities]:
    """Return those of each Vulkan 1.3 device, by its UUID in hex. `has_matrices` has those with that extension."""
    with _devices() as (loader, instance, devices):
        return dict(_describe(loader, instance, each, has_matrices) for each in devices)


def free_memory(uuid: str, is_discrete: bool) -> int | None:
    """Return what a process may still take of a device's own heap, or of all if it shares the host's memory.

    A driver without VK_EXT_memory_budget does not tell.
    """
    budget = _Structure(1000237000, 272)
    memory = _Structure(1000059006, 536, budget)
    with _devices() as (loader, instance, devices):
        for each in devices:
            if _describe(loader, instance, each, set())[0] == uuid:
                loader.vkGetPhysicalDeviceMemoryProperties2(each, memory.memory)
    heaps = [at for at in range(memory.read(276)) if memory.read(288 + 16 * at) & _DEVICE_LOCAL or not is_discrete]
    if not any(budget.read(16 + 8 * at, "Q") for at in heaps):
        return None
    left = [max(budget.read(16 + 8 * at, "Q") - budget.read(144 + 8 * at, "Q"), 1) for at in heaps]
    return max(left) if is_discrete else sum(left)


@contextmanager
def _devices() -> Iterator[tuple[ctypes.CDLL, ctypes.c_void_p, list[ctypes.c_void_p]]]:
    """Give the loader, an instance and its physical devices."""
    loader, instance, count = ctypes.CDLL(_LOADER), ctypes.c_void_p(), ctypes.c_uint32()
    application, request = _Structure(0, 48), _Structure(1, 64)
    struct.pack_into("I", application.memory, 44, _VERSION)
    struct.pack_into("P", request.memory, 24, ctypes.addressof(application.memory))
    if loader.vkCreateInstance(request.memory, None, ctypes.byref(instance)):
        yield loader, instance, []
        return
    try:
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles := (ctypes.c_void_p * count.value)())
        yield loader, instance, [*map(ctypes.c_void_p, handles)]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(
    loader: ctypes.CDLL, instance: ctypes.c_void_p, device: ctypes.c_void_p, has_matrices: set[str]
) -> tuple[str, Capabilities]:
    since_1_3 = _Structure(54, 216)
    since_1_1 = _Structure(50, 112, since_1_3)
    properties, features = _Structure(1000059001, 840, since_1_1), _Structure(0, 220)
    loader.vkGetPhysicalDeviceProperties2(device, properties.memory)
    loader.vkGetPhysicalDeviceFeatures(device, features.memory)
    uuid, limits = since_1_1.memory.raw[16:32].hex(), (properties.read(340), since_1_1.read(104, "Q"))
    shared_memory, threads, threads_along_x = map(properties.read, (528, 544, 548))
    subgroup, sized_stages, has_fast_dots = map(since_1_3.read, (16, 28, 72))
    has_shuffles, has_int64 = since_1_1.read(72) & _SHUFFLES, features.read(160)
    has_room = shared_memory >= SHARED_MEMORY and min(threads, threads_along_x) >= THREADS
    if not (has_shuffles and has_int64 and has_room and subgroup >= SUBGROUP_SIZES[0]):
        return uuid, Capabilities(*limits)
    size = COOPERATIVE_SIZES.get(subgroup, 0) if uuid in has_matrices and sized_stages & _COMPUTE_STAGE else 0
    is_offered = size and (size, size, size, *_F16_BY_F16_INTO_F32) in _matrices(loader, instance, device)
    return uuid, Capabilities(*limits, subgroup, size if is_offered else 0, bool(has_fast_dots))


def _matrices(loader: ctypes.CDLL, instance: ctypes.c_void_p, device: ctypes.c_void_p) -> Iterator[tuple[int, ...]]:
    """Return the fields of each `VkCooperativeMatrixPropertiesKHR`."""
    loader.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    query = loader.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    query(device, ctypes.byref(count := ctypes.c_uint32()), None)
    rows = ctypes.create_string_buffer(struct.pack("I52x", 1000506001) * count.value, 56 * count.value)
    query(device, ctypes.byref(count), rows)
    return struct.iter_unpack("16x9I4x", rows.raw)
