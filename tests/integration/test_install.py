"""Installed outside the checkout."""

import re
import shutil
import site
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests.conftest import PARROT_TEXT, ROOT, run
from tests.support.serving import serving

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


@pytest.mark.download
def test_a_copied_build_runs_where_only_the_runtime_is_installed(parrot, parrot_build, tmp_path):
    """By the manual's one command."""
    venv.create(tmp_path / "environment")
    python = tmp_path / "environment/bin/python"
    assert "pip install ./runtime\n" in (ROOT / "docs/builds.md").read_text()
    installed = run([*PIP, "--python", python, "install", "--no-compile", ROOT / "runtime"])
    assert (installed.returncode, "ERROR" in installed.stderr) == (0, False), installed.stderr
    succeed(*PIP, "--python", python, "check")
    build, elsewhere = shutil.copytree(parrot_build, tmp_path / "möved build"), {"XDG_CACHE_HOME": str(tmp_path)}
    assert (
        succeed(python.with_name("ingot"), "generate", build, "hi", cwd=tmp_path, env=elsewhere) == PARROT_TEXT + "\n"
    )
    assert "cpu" in succeed(python.with_name("ingot"), "devices", cwd=tmp_path)

    assert parrot.name in succeed(python.with_name("ingot"), "list", cwd=tmp_path)
    assert not re.search("torch|transformers|compiler|gradio", succeed(*PIP, "--python", python, "list"))
    with serving(build, ingot=[python.with_name("ingot")]) as server:
        assert server.chat(temperature=0, logprobs=True).choices[0].message.content == PARROT_TEXT


@pytest.mark.download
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
    assert "llama2_7b" in run([python, "-m", "aot.export", "--model", "llama2"], cwd=tmp_path).stderr
    fresh = shutil.copytree(parrot, tmp_path / "model")
    assert succeed(home / "bin/ingot", "generate", fresh, "hi", cwd=tmp_path) == PARROT_TEXT + "\n"


def test_the_runtime_has_the_full_packages_version_and_bounds():
    full, runtime = (tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in ("", "runtime"))
    assert runtime["version"] == f"{full['version']}+runtime"
    assert {*runtime["dependencies"]} < {*full["dependencies"]}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs make, on Linux")
@pytest.mark.parametrize(
    ("failing", "tried", "warns"),
    [
        ("nothing", ["+cpu"], False),
        ("+cpu", ["+cpu", "--torch-backend cpu"], False),
        ("torch", ["+cpu", "backend"], True),
    ],
)
def test_make_chat_takes_a_cpu_torch_from_where_it_can_and_no_test_tools(tmp_path, failing, tried, warns):
    """With stand-ins for the installers, which fail if their arguments have a word."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pip", "uv", "ingot"):
        (program := tmp_path / ".venv/bin" / name).write_text(
            f'#!/bin/sh\necho "{name} $*" >> log\ncase "$*" in *{failing}*) exit 1;; esac\n'
        )
        program.chmod(0o755)
    said = succeed("make", "chat", f"PYTHON={sys.executable}", cwd=tmp_path, env={"MAKEFLAGS": ""})
    *first, install, chat = (tmp_path / "log").read_text().splitlines()
    assert all(word in line for word, line in zip(tried, [each for each in first if "torch==" in each], strict=True))
    assert (install, chat.split()[:2], "out of reach" in said) == ("pip install -e .", ["ingot", "ui"], warns)
