"""The package, installed outside the checkout into an environment that borrows this one's torch."""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.scripts import ROOT, run_command

FOLDERS = {"shardfx": "shardfx"} | {name: f"shardfx/{name}" for name in ("compiler", "passes", "runtime")}

SCRIPT = """
import importlib, pkgutil, sys

# What a user who installed only shardfx does not have.
sys.modules.update(dict.fromkeys(["transformers", "safetensors"]))
NEED_AN_EXTRA = ("shardfx.integrations.", "shardfx.compiler.ops.random_kernel")  # a trainer, or Triton

import torch
import shardfx

def model():
    return torch.nn.Linear(3, 1), (torch.ones(4, 3),), lambda model, x: model(x).square().mean()

if __name__ == "__main__":
    for module in pkgutil.walk_packages(shardfx.__path__, "shardfx."):
        if not module.name.startswith(NEED_AN_EXTRA):
            assert importlib.import_module(module.name).__file__.startswith(sys.prefix), module.name
    assert all(getattr(shardfx, name) for name in shardfx.__all__)
    layer, inputs, loss = model()
    sharded = shardfx.compile(layer, "fsdp.shard", loss=loss)
    optimizer = torch.optim.SGD(sharded.parameters(), lr=0.1)
    before = sharded.forward_backward(*inputs)
    optimizer.step()
    shardfx.save("saved", sharded, optimizer, extra="trained")
    assert sharded.forward_backward(*inputs) < before
    print(shardfx.load("saved", sharded, optimizer))
"""


@pytest.fixture
def source(tmp_path):
    """A copy, because building leaves files behind."""
    for name in FOLDERS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / "source" / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def pip(python, *arguments):
    run_command(python, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")


def wheel(source):
    pip(sys.executable, "wheel", source, "--wheel-dir", source.parent)
    return next(source.parent.glob("*.whl"))


def git_url(source):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Test"]):
        run_command("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_package_trains_and_has_its_command(package, source, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    installed = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # Python reads no .pth files in a folder that one names, so the editable install stays out of sight.
    (installed / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip(home / "bin/python", "install", "--ignore-installed", package(source))
    for name, place in FOLDERS.items():
        files = [file.relative_to(source / name) for file in (source / name).rglob("*")]
        assert [file for file in files if not (installed / place / file).exists()] == []

    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "fsdp.shard").write_text("mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n")
    assert "trained" in run_command(home / "bin/python", "script.py", cwd=tmp_path).splitlines()
    command = ["plan", "script.py:model", "fsdp.shard", "--world-size=2"]
    assert "all_gather" in run_command(home / "bin/shardfx", *command, cwd=tmp_path)
