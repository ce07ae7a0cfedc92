"""Each way to install gives all three distributions, and a server that works with no checkout."""

import re
import shutil
import tomllib
import zipfile

import pytest

from mqa_server.version import VERSION
from tests.install.support import Environment, mock_wheel
from tests.support import ROOT

PART = f"{VERSION}+source"
ALL = {"mqa_server": VERSION, "mqa_kernels": PART, "mqa_client": PART}


def check_everything_works(env):
    assert env.installed() == ALL
    env.run("mqa-server", "demo", "--device=cpu")


def test_a_checkout(env, checkout):
    env.run("pip", "install", ".", cwd=checkout)
    shutil.rmtree(checkout)
    check_everything_works(env)


def test_a_git_url(env, checkout):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
        env.run("git", *command, cwd=checkout)
    env.run("pip", "install", f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    check_everything_works(env)


def test_the_wheels(env, dist):
    env.run("pip", "install", *dist.glob("*.whl"))
    check_everything_works(env)


def test_the_servers_sdist(env, dist):
    env.run("pip", "install", dist / f"mqa_server-{VERSION}.tar.gz")
    check_everything_works(env)


def test_an_editable_install_follows_all_three_folders(env, checkout):
    env.run("pip", "install", "--editable", checkout)
    for folder in ("mqa_server", "kernels/mqa_kernels", "client/mqa_client"):
        (checkout / folder / "added.py").touch()
    env.run("python", "-c", "import mqa_server.added, mqa_kernels.added, mqa_client.added")


def test_the_server_lists_what_its_parts_need_since_an_editable_install_has_no_parts():
    def needs(folder):
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        return {
            *project["dependencies"],
            *project.get("optional-dependencies", {}).get("triton", ()),
        }

    assert needs(".") >= needs("kernels") | needs("client")


@pytest.mark.parametrize("name", ALL)
def test_a_wheel_holds_its_own_package_and_nothing_else(dist, name):
    with zipfile.ZipFile(dist / f"{name}-{ALL[name]}-py3-none-any.whl") as wheel:
        folders = {member.split("/")[0] for member in wheel.namelist()}
    assert folders == {name, f"{name}-{ALL[name]}.dist-info"}


@pytest.mark.parametrize(
    ("name", "without"), [("mqa_kernels", "grpc|google|protobuf"), ("mqa_client", "torch|triton")]
)
def test_a_part_works_alone(tmp_path, index, dist, name, without):
    env = Environment(tmp_path, index, without)
    env.run("pip", "install", *dist.glob(f"{name}-*.whl"))
    assert env.installed() == {name: PART}
    env.run("python", "-c", f"from {name} import *")


def test_attach_works_with_the_clients_extra_and_names_it_when_missing(env, index, dist):
    (wheel,) = dist.glob("mqa_client-*.whl")
    program = "python", "-c", "from mqa_client.transformers import attach"
    (folder := env.folder / "bare").mkdir()
    bare = Environment(folder, index, without="^transformers")
    bare.run("pip", "install", wheel)
    assert "with its `transformers` extra" in bare.run(*program, succeeds=False)
    assert "transformers>=" in bare.run("pip", "install", f"{wheel}[transformers]", succeeds=False)

    env.run("pip", "install", f"{wheel}[transformers]")
    env.run(*program)


def test_the_servers_wheel_alone_takes_no_strangers_package(env, dist):
    refusal = env.run("pip", "install", *dist.glob("mqa_server-*.whl"), succeeds=False)
    assert re.search(f"No matching distribution found for mqa-\\w+=={re.escape(PART)}", refusal)
    assert env.installed() == {}


def test_an_upgrade_from_the_single_wheel_loses_no_file(env, checkout):
    files = {f"{package}/__init__.py": "" for package in ALL}
    env.run("pip", "install", mock_wheel(env.folder, "mqa-server", "0.1.0", files))
    refusal = env.run("pip", "install", checkout, succeeds=False)
    assert "run `pip uninstall mqa-server` first" in refusal
    assert (env.packages / "mqa_kernels/__init__.py").exists()

    env.run("pip", "uninstall", "--yes", "mqa-server")
    env.run("pip", "install", checkout)
    check_everything_works(env)
