"""Pack all that the GPU report needs, for a machine that has only Python and NumPy. See docs/gpu-report.md."""

import argparse
import ctypes
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distribution, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu.cases import PACK_FOLDER, ROOT, TIMED

TARGETS = ("cuda:sm_80", "vulkan:subgroup32-coop16", "vulkan:subgroup32", "cuda:sm_80-portable", "vulkan:portable")
# By machine. The first runs nearly anywhere and gives the logits. Threads are timed on the last that can run.
CPU_TARGETS = {"x86_64": ("cpu:x86-64-v3", "cpu:x86-64-v4-vnni"), "aarch64": ("cpu:aarch64",)}
MAX_BYTES = 45 * 2**20  # With the source tree, that is well under 64 MiB.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")

_CONTENTS, _FACTS = "contents.tar.gz", "pack.json"
_FOR_EACH_PYTHON = ("iree-base-runtime", "ml-dtypes")  # The others have a stable ABI, or need no native code.
_PACKAGES = (*_FOR_EACH_PYTHON, "tokenizers", "safetensors", "jinja2", "markupsafe", "platformdirs", "gguf", "pyyaml")
_UNUSED = re.compile(
    r"^\.\.|__pycache__|_tracy/|/share/|/scripts/|/(_yaml|_speedups)\.|/iree-(?!(cpuinfo|profile|benchmark-module)$)"
)
# Vulkan's loader, and what NVIDIA's Vulkan driver loads even with no display. Containers often lack them.
_LIBRARIES = ("libvulkan.so.1", "libEGL.so.1", "libGLdispatch.so.0")
_MOUNTED_DRIVER = Path("/usr/local/nvidia/share")  # Where Kubernetes puts NVIDIA's manifests.


def commit() -> str | None:
    with suppress(OSError):
        command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return None


def unpack(folder: Path, root: Path) -> dict[str, Any]:
    """Put a pack's contents in `root`, and return its facts."""
    facts = json.loads((folder / _FACTS).read_text())
    if facts["machine"] != _machine():
        raise ValueError(f"it is for {facts['machine']}, and this is {_machine()}")
    with tarfile.open(folder / _CONTENTS) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 added it.
        archive.extractall(root)
    for library in root.glob("lib/*"):
        with suppress(OSError):
            ctypes.CDLL(library.name)
            library.unlink()  # The machine's own suits its drivers better.
    return dict(facts)


def environment(root: Path) -> dict[str, str]:
    """Return the variables under which a child finds this source tree, whatever was unpacked, and the driver."""
    paths = {"PYTHONPATH": [ROOT, root / "site"], "LD_LIBRARY_PATH": [root / "lib"]}
    if _MOUNTED_DRIVER.is_dir():
        paths["XDG_DATA_DIRS"] = [Path("/usr/local/share"), Path("/usr/share"), _MOUNTED_DRIVER]
        vendors = (Path("/etc"), Path("/usr/share"), _MOUNTED_DRIVER)
        paths["__EGL_VENDOR_LIBRARY_DIRS"] = [each / "glvnd" / "egl_vendor.d" for each in vendors]
    return {
        name: os.pathsep.join(map(str, filter(None, [*each, os.environ.get(name)]))) for name, each in paths.items()
    }


def _machine() -> str:
    return f"{sys.platform} {platform.machine()}"


def _add_packages(site: Path, pythons: Sequence[str], downloads: Path) -> None:
    """Copy what is used of the installed packages, and add other Pythons' native modules beside them."""
    for package in map(distribution, _PACKAGES):
        for file in (each for each in package.files or () if not _UNUSED.search(each.as_posix())):
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(str(file.locate()), site / file)
    wanted = [f"{name}=={version(name)}" for name in _FOR_EACH_PYTHON]
    for python in (each for each in pythons if each != "{}.{}".format(*sys.version_info)):
        folder = downloads / "-".join([python, *wanted])
        if len(list(folder.glob("*.whl"))) < len(wanted):
            command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
            command += [f"--python-version={python}", f"--platform=manylinux_2_28_{platform.machine()}"]
            if subprocess.run([*command, f"--dest={folder}", *wanted]).returncode:
                sys.exit(f"error: cannot download the wheels for Python {python}. Leave it out of --pythons.")
        for path in folder.glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(site, [x for x in wheel.namelist() if x.endswith(".so") and not _UNUSED.search(x)])


def _add_libraries(folder: Path) -> None:
    folder.mkdir()
    if ldconfig := shutil.which("ldconfig", path=f"{os.defpath}:/sbin:/usr/sbin"):
        listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True).stdout
        for name in _LIBRARIES:
            if found := re.search(rf"^\s*{re.escape(name)} \(libc6,[^)]*64\) => (.+)$", listing, re.MULTILINE):
                shutil.copy(found[1], folder / name)


def _write_archive(root: Path, path: Path) -> None:
    """Store files of equal contents once, such as the weights that all targets share."""
    stored = dict[bytes, str]()
    with tarfile.open(path, "w:gz", compresslevel=6, dereference=True) as archive:
        for file in sorted(each for each in root.rglob("*") if each.is_file()):
            entry = archive.gettarinfo(file, name := file.relative_to(root).as_posix())
            first = stored.setdefault(hashlib.sha256(file.read_bytes()).digest(), name)
            if first != name and file.suffix in (".irpa", ".vmfb"):
                entry.type, entry.linkname, entry.size = tarfile.LNKTYPE, first, 0
            with file.open("rb") as contents:
                archive.addfile(entry, contents)


def _target(text: str) -> str:
    if not re.fullmatch(r"(cpu|cuda|vulkan|rocm|metal):[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a backend and a target, such as cuda:sm_80")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.pack", description=__doc__)
    parser.add_argument("--output", type=Path, default=PACK_FOLDER, help="default: gpu-pack")
    parser.add_argument("--targets", nargs="+", type=_target, default=TARGETS, help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--shapes", nargs="*", choices=TIMED, default=list(TIMED), help="to time (default: all)")
    parser.add_argument("--pythons", nargs="*", default=PYTHONS, help=f"beside this one (default: {' '.join(PYTHONS)})")
    options = parser.parse_args()
    # The report imports this module where the compiler is missing.
    from benchmarks.gpu import builds, machine
    from benchmarks.shapes import scratch_folder

    targets = list(dict.fromkeys(options.targets))
    if not any(each.startswith("cpu:") for each in targets):
        targets += CPU_TARGETS.get(platform.machine(), CPU_TARGETS["aarch64"])
    facts = {"commit": commit(), "builder": machine.builder(), "machine": _machine(), "targets": targets}
    with TemporaryDirectory(prefix="ingot-gpu-pack-") as name:
        root = Path(name)
        _add_packages(root / "site", options.pythons if sys.platform == "linux" else (), scratch_folder() / "wheels")
        _add_libraries(root / "lib")
        builds.make_all(root, targets, options.shapes)
        options.output.mkdir(parents=True, exist_ok=True)
        _write_archive(root, options.output / _CONTENTS)
    (options.output / _FACTS).write_text(json.dumps(facts, indent=1) + "\n")
    size = (options.output / _CONTENTS).stat().st_size
    print(f"{options.output} has {size / 2**20:.1f} MiB, for {' '.join(targets)}.")
    if size > MAX_BYTES:
        sys.exit(
            f"error: that is over the limit of {MAX_BYTES >> 20} MiB. Give fewer --targets, --shapes or --pythons."
        )


if __name__ == "__main__":
    main()
