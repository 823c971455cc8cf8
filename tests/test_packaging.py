"""A built wheel, and an install from git, export from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_copy_exports(case, how, tmp_path):
    def run(*command, cwd=tmp_path, **options):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    copy, site, pip = tmp_path / "copy", tmp_path / "site", [sys.executable, "-m", "pip", "-q"]
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if how == "wheel":
        run(*pip, "wheel", "--no-deps", copy)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, requirement)

    def files(folder):
        return {path.relative_to(folder) for pattern in ("*.py", "py.typed") for path in folder.rglob(pattern)}

    assert files(site / "mobius") == files(copy / "src")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import mobius; print(mobius.__file__)", env=environment).startswith(str(site))
    run(site / "bin/mobius", "export", case("qwen3-64"), "out", "--features", "paged-attention", env=environment)
    assert (tmp_path / "out/model.onnx.data").stat().st_size > 100_000
