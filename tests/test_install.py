"""Installed outside the checkout. The dependencies are borrowed from this environment, to save gigabytes."""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import PARROT_TEXT, ROOT, run

pytestmark = pytest.mark.download
_NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "artifacts", "dist")


def succeed(*command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(kind, parrot, parrot_build, tmp_path):
    source, home, pip = tmp_path / "source", tmp_path / "environment", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, source, ignore=_NOT_SOURCE)
    if kind == "wheel":
        succeed(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            succeed(*git, *step)
        package = f"git+{source.as_uri()}"
    venv.create(home)
    python, packages = home / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    succeed(*pip, "--python", python, "install", "--no-deps", package)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)

    where = "import aot.catalog as c, aot.store as s; print(c.MODEL_MAP, s.artifacts_folder(None), sep='\\n')"
    model_map, cache = map(Path, succeed(python, "-c", where, cwd=tmp_path, env={"INGOT_ARTIFACTS": ""}).splitlines())
    assert model_map.is_relative_to(packages.resolve())
    assert cache.name == "ingot"
    assert "llama2_7b" in run([python, "-m", "aot.export", "--model", "nope"], cwd=tmp_path).stderr
    fresh = shutil.copytree(parrot, tmp_path / "model")
    assert succeed(home / "bin/ingot", "generate", fresh, "hi", cwd=tmp_path) == PARROT_TEXT + "\n"
