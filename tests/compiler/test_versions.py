"""One message for a version of a library that is not supported."""

import sys
import tomllib
import types

import pytest

from shardfx import ShardfxError, ShardfxWarning
from shardfx.compiler.versions import SUPPORTED, require_supported
from tests.support.scripts import ROOT


def install(monkeypatch, library, version):
    monkeypatch.setitem(sys.modules, library, types.SimpleNamespace(__version__=version))


def test_an_older_library_is_refused_with_the_range(monkeypatch):
    install(monkeypatch, "trl", "1.9.3")
    with pytest.raises(ShardfxError, match=r"supports trl 1\.20 to 1\.21, but 1\.9\.3 is installed"):
        require_supported("trl")


def test_a_newer_library_gets_a_warning(monkeypatch):
    install(monkeypatch, "trl", "2.0.0.dev0")
    with pytest.warns(ShardfxWarning, match=r"supports trl 1\.20 to 1\.21"):
        require_supported("trl")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["1.20.0a0+git1234", "1.21.7"])
def test_vendor_builds_and_patch_releases_count_as_their_minor_version(monkeypatch, version):
    install(monkeypatch, "trl", version)
    assert require_supported("trl") is None


def test_pip_and_ci_have_the_same_range_for_torch():
    oldest, newest = SUPPORTED["torch"]
    major, minor = newest.split(".")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={oldest},<{major}.{int(minor) + 1}" in project["dependencies"]
    assert f"torch=={oldest}." in (ROOT / "requirements/oldest.txt").read_text()
    assert f"torch=={newest}." in (ROOT / "requirements/newest.txt").read_text()
