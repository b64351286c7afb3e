"""Lists this machine's devices, and picks the one that a build should run on."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runtime.system import cgroups, cpu, vulkan
from runtime.system.errors import IngotError

DRIVERS = {"cpu": "local-task", "vulkan": "vulkan", "rocm": "hip", "cuda": "cuda", "metal": "metal"}  # IREE's names.
_BACKENDS = {name: backend for backend, driver in DRIVERS.items() for name in (backend, driver)}
_BACKENDS |= dict.fromkeys(["cpu-task", "cpu-sync", "local-sync"], "cpu")  # SHARK-Studio's spellings.
NEEDS = {
    "vulkan": "a Vulkan 1.3 driver and its loader (on Debian, libvulkan1 and the GPU's driver)",
    "rocm": "an AMD GPU and ROCm (libamdhip64.so)",
    "cuda": "an NVIDIA GPU and its driver (libcuda.so)",
    "metal": "macOS",
}
MAX_DEVICES = 16
_VULKAN_TYPES = {"discrete-gpu": 0, "cpu": 2}  # The default device is the one with the least; any other type has 1.

_share: float | None = None


@dataclass(frozen=True)
class Hardware:
    backend: str
    index: int
    name: str
    architecture: str | None = None  # Its best target, such as sm_86, gfx1100 or subgroup32.
    memory: int | None = None  # In bytes, if the driver tells.
    vulkan_type: str | None = None
    details: str = ""  # Enough to tell a change of device or of driver.
    uuid: str = ""  # Of a Vulkan device, in hex.
    handle: int = 0  # IREE's id of it.
    capabilities: vulkan.Capabilities | None = None  # Of a Vulkan device.

    @property
    def address(self) -> str:
        """The device's name, as `--device` takes it."""
        return "cpu" if self.backend == "cpu" else f"{self.backend}://{self.index}"

    @property
    def is_software(self) -> bool:
        return self.vulkan_type == "cpu"

    @property
    def shares_memory(self) -> bool:
        """Whether it is a GPU that has no memory but the host's."""
        is_integrated = self.vulkan_type == "integrated-gpu" or "memory-is-integrated-memory: 1" in self.details
        return is_integrated or self.backend == "metal"

    def mismatch(self, target: str, features: Collection[str]) -> str | None:
        """Return why this GPU cannot run code for a target that needs these features, or None."""
        if self.backend == "vulkan":
            missing = set(features) - (self.capabilities.features if self.capabilities else set())
            return f"{self.name} lacks {', '.join(sorted(missing))}" if missing else None
        built, found = target.partition("-")[0], self.architecture
        if not (found and re.fullmatch(r"sm_\d+|gfx\w+", built)):
            return None
        # NVIDIA's driver compiles a build again for any later GPU. AMD's runs only the architecture's own.
        fits = int(found[3:]) >= int(built[3:]) if found[:3] == built[:3] == "sm_" else found == built
        return None if fits else f"{self.name} is {found}"


def parse_addresses(addresses: str) -> list[tuple[str, int | None]]:
    """Return the backend of each device in a list with commas, and the index if there is one.

    A label may come first, as in `Radeon => vulkan://0`.
    """
    found = []
    for address in addresses.rpartition("=>")[2].split(","):
        name, _, index = address.strip().partition("://")
        if name not in _BACKENDS or not re.fullmatch(r"[0-9]{0,6}", index):
            advice = "Give one such as cpu or vulkan://0; `ingot devices` lists them."
            raise IngotError(f"There is no device {addresses if '=>' in addresses else address!r}. {advice}")
        found.append((_BACKENDS[name], int(index) if index else None))
    if len(found) > MAX_DEVICES:
        raise IngotError(f"{len(found)} devices are named, and a model can be split over {MAX_DEVICES}. Name fewer.")
    return found


def backends_of(addresses: str) -> str:
    """Return the --backend that a --device stands for."""
    return ",".join(backend for backend, _ in parse_addresses(addresses))


def devices(backend: str) -> list[Hardware]:
    """Return a backend's devices, with the default first."""
    if backend == "cpu":
        return [Hardware("cpu", 0, cpu.machine(), memory=host_memory(), details=" ".join(sorted(cpu.features())))]
    found = [_describe(backend, index, record, details) for index, (record, details) in enumerate(_query(backend))]
    return sorted(found, key=lambda each: _VULKAN_TYPES.get(each.vulkan_type or "", 1))


def find_devices(backends: Sequence[str], addresses: str | None) -> list[Hardware]:
    """Return a device of each of these backends. Where `addresses` gives no index, it is the best that is left."""
    wanted = parse_addresses(addresses or ",".join(backends))
    if [backend for backend, _ in wanted] != list(backends):
        again = f"Export the model with --backend {backends_of(addresses or '')}"
        again += ", or leave the device out" * (len(backends) > 1)
        raise IngotError(f"A build for {','.join(backends)} cannot run on {addresses!r}. {again}.")
    here, found = {backend: devices(backend) for backend in backends}, list[Hardware]()
    for backend, index in wanted:
        if not here[backend]:
            advice = "`ingot devices` lists what is here, and --backend cpu runs anywhere."
            raise IngotError(f"This machine has no {backend} device: that needs {NEEDS[backend]}. {advice}")
        left = [each for each in here[backend] if not (each in found or (backend, each.index) in wanted)]
        left = here[backend] if backend == "cpu" or index is not None else left
        if not (device := next((each for each in left if index in (None, each.index)), None)):
            missing = f"further {backend} device" if index is None else f"device '{backend}://{index}'"
            listed = ", ".join(each.address for each in here[backend])
            raise IngotError(f"There is no {missing}. This machine has {listed}.")
        found.append(device)
    return found


def find_device(backend: str, address: str | None) -> Hardware:
    return find_devices([backend], address)[0]


def named_devices(addresses: str) -> list[Hardware]:
    return find_devices(backends_of(addresses).split(","), addresses)


def addresses_of(found: Iterable[Hardware]) -> str:
    """Undo `named_devices`."""
    return ",".join(each.address for each in found)


def share_machine(share: float) -> None:
    """Declare this process's share of a machine where others run engines too. Call it before making an engine."""
    global _share
    _share = share


def is_machine_shared() -> bool:
    return _share is not None


def host_memory() -> int:
    """Return the bytes that this process may plan with: its share of `whole_memory`."""
    return int(whole_memory() * (_share or 1))


def whole_memory() -> int:
    """Return the machine's memory in bytes, or a container's limit if that is less."""
    if sys.platform == "win32":
        import psutil

        installed = psutil.virtual_memory().total
    else:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, cgroups.memory_limit() or installed)


def _query(backend: str) -> list[tuple[dict[str, Any], str]]:
    import iree.runtime as rt  # Finding a cached CPU build must not pay for this import.

    try:
        driver = rt.get_driver(DRIVERS[backend])
        found = [(each, driver.dump_device_info(each["device_id"])) for each in driver.query_available_devices()]
    except (RuntimeError, ValueError):  # No such driver in this IREE, or no library for it to load.
        return []
    if backend == "vulkan" and found:
        uuids = [record["path"].removeprefix("GPU-").replace("-", "") for record, _ in found]
        pairs = list(zip(uuids, found, strict=True))
        known = vulkan.capabilities({uuid for uuid, (_, details) in pairs if " cooperativeMatrix=yes" in details})
        return [
            (record | {"uuid": uuid, "capabilities": known.get(uuid)}, details) for uuid, (record, details) in pairs
        ]
    return found


def _describe(backend: str, index: int, record: dict[str, Any], details: str) -> Hardware:
    """Parse a device's properties, which IREE gives only as text."""

    def find(pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, details, re.MULTILINE)) else None

    capability = find(r"gpu-compute-capability: (\d+\.\d)") if backend == "cuda" else None
    sizes = [int(each) for each in re.findall(r"\] size=(\d+) flags=0x\w*[13]$", details, re.MULTILINE)]  # Local heaps.
    sizes += [int(each) * 2**20 for each in re.findall(r"total-global-memory-size: (\d+) MB", details)]
    found = Hardware(
        backend=backend,
        index=index,
        name=find(r"^name: (.+)") or record["name"],
        architecture=f"sm_{capability.replace('.', '')}" if capability else find(r"gpu-arch-name: (gfx\w+)"),
        memory=max(sizes, default=None),
        vulkan_type=find(r"^type: (\S+)"),
        details=f"{record['path']}\n{details}",
        uuid=record.get("uuid", ""),
        handle=record["device_id"],
        capabilities=record.get("capabilities"),
    )
    offered = found.capabilities
    if offered and found.is_software:  # It imitates everything, and takes minutes to compile cooperative matrices.
        offered = offered._replace(has_fast_dots=True, cooperative=0)
    return replace(found, architecture=offered.best_target) if offered else found
