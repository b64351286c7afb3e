"""Calls `iree-compile`."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aot.compiler import rewrites
from aot.targets import Target, no_such_target
from runtime.system.errors import IngotError

_LINKER_FLAG = "--iree-llvmcpu-embedded-linker-path"


def check_target(target: Target) -> None:
    """Refuse a misspelt GPU before any long work, by compiling an empty function for it."""
    if target.backend != "cpu" and _compile("-", "-", target.flags, b"func.func @f() { return }").returncode:
        raise no_such_target(target.backend, target.name)


def compile_module(source: Path, output: Path, flags: Sequence[str]) -> None:
    """Compile to a vmfb, stopping after each phase whose result these flags need rewritten."""
    path, text, resume = str(source.absolute()), b"", list[str]()
    for phase, rewrite in rewrites.needed(flags):
        written = _checked(_compile(path, "-", [*flags, *resume, f"--compile-to={phase}"], text))
        path, text, resume = "-", rewrite(written.decode()).encode(), [f"--compile-from={phase}"]
    _checked(_compile(path, str(output.absolute()), [*flags, *resume], text))


def _checked(result: subprocess.CompletedProcess[bytes]) -> bytes:
    if result.returncode:
        lines = "\n".join(line[:300] for line in result.stderr.decode(errors="replace").splitlines()[:6])
        said = f"It said:\n{lines}" if lines else "It was killed: is there enough free memory?"
        raise IngotError(f"The compiler failed. Check --target, and any compile_flags in model_map.yaml. {said}")
    return result.stdout


def _compile(source: str, output: str, flags: Sequence[str], text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    from iree.compiler.tools.binaries import find_tool  # A cache hit must not pay for this import.

    compiler = os.path.abspath(find_tool("iree-compile"))
    command = [compiler, source, "-o", output, *flags]
    if sys.platform == "win32":
        return subprocess.run(command, input=text, capture_output=True)
    # IREE 3.14 starts its linker through a shell, and quotes neither the linker's path nor those of its scratch files.
    linker = str(Path(compiler).with_name("iree-lld"))
    if shlex.quote(linker) != linker and not any(flag.startswith(_LINKER_FLAG) for flag in flags):
        command.append(f"{_LINKER_FLAG}={shlex.quote(linker)}")
    temp, folder = str(temp_folder()), None
    if shlex.quote(temp) != temp:
        temp, folder = ".", temp
    return subprocess.run(command, input=text, capture_output=True, cwd=folder, env=os.environ | {"TMPDIR": temp})


def temp_folder() -> Path:
    """Return the folder that the compiler links in."""
    given = os.environ.get("TMPDIR", "")
    return Path(given if os.path.isdir(given) and os.access(given, os.W_OK) else tempfile.gettempdir())
