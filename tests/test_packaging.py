import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

from traso import InputError
from traso.detect.detectors import feature_squeezing as squeezing
from traso.store.serving import _requirements

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
LINKED = ("cli", "detect", "store")


def test_a_plain_install_writes_no_package_of_another_project():
    plain = {re.split(r"[^\w.-]", line)[0] for line in PROJECT["dependencies"]}
    written = {
        package for package, names in metadata.packages_distributions().items() if plain & set(map(str.lower, names))
    }
    assert {"torch", "pyautoattack"} <= written
    assert written.isdisjoint({"robustbench", "autoattack", "cv2", "tests", "examples", "utils"})


def test_a_missing_extra_is_named_at_the_version_that_is_declared():
    (pinned,) = PROJECT["optional-dependencies"]["torchattacks"]
    assert f"pip install {pinned}" in (ROOT / "traso" / "attacks" / "torchattacks.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_a_clone_without_symbolic_links_installs_and_runs(tmp_path, kind):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in ("traso", *LINKED):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__", *LINKED))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for name in LINKED:
        (clone / "traso" / name).write_text(f"../{name}")
    build = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    zipfile.ZipFile(next(clone.glob("dist/*.whl"))).extractall(site)
    # Without the environment's own .pth files, one of which may lead to this checkout.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    code = (
        f"import site, sys; site.addsitedir({str(site)!r}); sys.path += {libraries!r}\n"
        "import traso.detect, traso.store, traso.cli.report as report; from importlib.resources import files\n"
        f"assert report.__file__.startswith({str(tmp_path)!r}) and (files(report) / 'page.html').is_file()\n"
        "from traso.cli.app import main; main()"
    )
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code, "--version"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.stdout.startswith(b"traso "), done.stderr
    # In the clone itself, its folder goes before what is installed.
    code = "import traso.cli, traso.detect, traso.store"
    assert subprocess.run([sys.executable, "-S", "-c", code], cwd=clone, env=environment).returncode == 0


def test_an_export_lists_the_headless_opencv_where_another_build_stands_in(monkeypatch):
    def version(name):
        return {"opencv-python": "4.11.0.86"}.get(name) or metadata.version(name.replace("opencv", "absent"))

    monkeypatch.setattr("traso.store.versions.version", version)
    assert [line for line in _requirements("") if "opencv" in line] == ["opencv-python-headless==4.11.0.86"]


def test_feature_squeezing_names_the_library_that_it_lacks(monkeypatch):
    squeezing._opencv.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="pip install opencv-python-headless"):  # noqa: PT012
        patch.setitem(sys.modules, "cv2", None)
        squeezing.non_local_means(torch.zeros(1, 3, 8, 8))
    assert not squeezing.non_local_means(torch.zeros(1, 3, 8, 8)).any()
