import shutil
import subprocess
import sys

import pytest

from mqa_server.version import VERSION
from tests.install.support import Environment, mock_wheel
from tests.support import ROOT


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """Stands for PyPI: the build tools, a Triton, and strangers' packages under our names."""
    folder = tmp_path_factory.mktemp("index")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    subprocess.run([*download, "hatchling", "editables"], check=True)
    mock_wheel(folder, "triton", "3.9.0", {"triton/__init__.py": "print('PyPI')"})
    for name in ("mqa-kernels", "mqa-client", "mqa-server"):
        for version in (VERSION, "99"):
            mock_wheel(folder, name, version, {"stranger.py": ""})
    return folder


@pytest.fixture
def env(tmp_path, index):
    return Environment(tmp_path, index)


def copy_of_the_tree(folder):
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().splitlines()]
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", *ignored))


@pytest.fixture
def checkout(tmp_path):
    return copy_of_the_tree(tmp_path / "a checkout")


@pytest.fixture(scope="session")
def dist(tmp_path_factory, index):
    """The three sdists, and the wheels built from them. Their checkout is gone."""
    env = Environment(tmp_path_factory.mktemp("build"), index)
    checkout = copy_of_the_tree(env.folder / "checkout")
    for project in (".", "kernels", "client"):
        env.run("python", "-m", "build", "--outdir", "dist", checkout / project)
    shutil.rmtree(checkout)
    return env.folder / "dist"
