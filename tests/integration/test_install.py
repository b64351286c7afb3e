"""Installed outside the checkout."""

import re
import shlex
import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import PARROT_TEXT, ROOT, run
from tests.support.serving import serving

pytestmark = pytest.mark.download
PIP = [sys.executable, "-m", "pip"]
_NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "artifacts", "dist")


def succeed(*command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def new_environment(home, *packages):
    venv.create(home)
    succeed(*PIP, "--python", home / "bin/python", "install", "--no-deps", *packages)
    return home / "bin/python"


def test_a_copied_build_runs_where_only_the_runtime_is_installed(parrot_build, tmp_path):
    """From a wheel, and with the packages that the manual lists."""
    succeed(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    python = new_environment(tmp_path / "environment", *tmp_path.glob("*.whl"))
    manual = (ROOT / "docs/builds.md").read_text()
    needed, for_server = (re.search(f"pip install ({first}[^#\n]*)", manual)[1] for first in ("iree-base", "fastapi"))
    succeed(*PIP, "--python", python, "install", "--no-compile", *shlex.split(needed))
    build, elsewhere = shutil.copytree(parrot_build, tmp_path / "möved build"), {"XDG_CACHE_HOME": str(tmp_path)}
    assert (
        succeed(python.with_name("ingot"), "generate", build, "hi", cwd=tmp_path, env=elsewhere) == PARROT_TEXT + "\n"
    )
    assert "cpu" in succeed(python.with_name("ingot"), "devices", cwd=tmp_path)

    succeed(*PIP, "--python", python, "install", "--no-compile", *shlex.split(for_server))
    assert not re.search("torch|transformers|compiler", succeed(*PIP, "--python", python, "list"))
    with serving(build, ingot=[python.with_name("ingot")]) as server:
        assert server.chat(temperature=0, logprobs=True).choices[0].message.content == PARROT_TEXT


def test_an_installed_copy_does_the_main_job(parrot, parrot_build, tmp_path):
    """From git. The dependencies are borrowed from this environment, to save gigabytes."""
    source, home = shutil.copytree(ROOT, tmp_path / "source", ignore=_NOT_SOURCE), tmp_path / "environment"
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        succeed(*git, *step)
    python = new_environment(home, f"git+{source.as_uri()}")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)

    where = "import aot.catalog as c, aot.cache.store as s; print(c.MODEL_MAP, s.artifacts_folder(None), sep='\\n')"
    model_map, cache = map(Path, succeed(python, "-c", where, cwd=tmp_path, env={"INGOT_ARTIFACTS": ""}).splitlines())
    assert model_map.is_relative_to(packages.resolve())
    assert cache.name == "ingot"
    assert "llama2_7b" in run([python, "-m", "aot.export", "--model", "nope"], cwd=tmp_path).stderr
    fresh = shutil.copytree(parrot, tmp_path / "model")
    assert succeed(home / "bin/ingot", "generate", fresh, "hi", cwd=tmp_path) == PARROT_TEXT + "\n"
