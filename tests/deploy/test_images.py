"""The images' install step, without Docker: in a new environment, from the build's context."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture
def context(tmp_path):
    """What .dockerignore lets through."""
    folder = tmp_path / "source"
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def run(*command, cwd, **env):
    inherited = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True)


def test_the_context_installs_a_working_server_beside_a_triton_of_another_name(context, tmp_path):
    # As on ROCm, Triton can be imported, and pip knows of no such distribution.
    base = tmp_path / "base"
    base.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"^triton-|mqa", path.name):
            (base / path.name).symlink_to(path)
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "base.pth").write_text(str(base))

    install = run(venv / "bin/python", "deploy/docker/install.py", cwd=context)
    assert install.returncode == 0, install.stderr
    installed = {path.name.split("-")[0] for path in packages.glob("*-info")}
    assert installed == {"mqa_server", "mqa_kernels", "mqa_client"}
    shutil.rmtree(context)
    demo = run(venv / "bin/mqa-server", "demo", "--device=cpu", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr


def test_a_base_image_with_an_old_triton_stops_the_build(context, tmp_path):
    (tmp_path / "torch.py").write_text('__version__ = "2.10.0+rocm7.2"')
    (tmp_path / "triton.py").write_text('__version__ = "3.5.1+rocm7.2"')
    install = run(sys.executable, "deploy/docker/install.py", cwd=context, PYTHONPATH=str(tmp_path))
    assert install.returncode == 1
    assert "the base image has triton 3.5.1+rocm7.2; mqa-server needs triton>=3.6" in install.stderr


@pytest.mark.parametrize(("gpu", "toolkit"), [("mi355x", "rocm"), ("nvidia", "cuda")])
def test_an_image_has_the_name_and_the_user_that_the_chart_expects(helm, gpu, toolkit):
    dockerfile = (ROOT / f"deploy/docker/{toolkit}.Dockerfile").read_text()
    pod = helm.render(gpu=gpu)["StatefulSet", "mqa"]["spec"]["template"]["spec"]
    assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**pod["securityContext"]) in dockerfile
    assert f"-t {pod['containers'][0]['image']} " in dockerfile


def instructions(toolkit, kind):
    dockerfile = (ROOT / f"deploy/docker/{toolkit}.Dockerfile").read_text()
    return re.findall(rf"^{kind} (.+)$", dockerfile, re.MULTILINE)


def variables(toolkit):
    return dict(pair.split("=") for line in instructions(toolkit, "ENV") for pair in line.split())


@pytest.mark.parametrize("toolkit", ["rocm", "cuda"])
def test_an_images_state_is_on_a_volume_at_the_charts_path(helm, toolkit):
    state_dir = variables(toolkit)["MQA_STATE_DIR"]
    assert state_dir in instructions(toolkit, "VOLUME")
    pod = helm.render()["StatefulSet", "mqa"]["spec"]["template"]["spec"]
    assert f"--state-dir={state_dir}" in pod["containers"][0]["args"]


@pytest.mark.parametrize("toolkit", ["rocm", "cuda"])
def test_an_image_refuses_to_serve_without_a_gpu(toolkit, tmp_path):
    env = variables(toolkit)
    env = {name: f"{tmp_path}{text}" if text[0] == "/" else text for name, text in env.items()}
    flags = ("--host=127.0.0.1", "--port=0", "--metrics-port=0")
    served = subprocess.run(
        [sys.executable, "-m", "mqa_server", "serve", *flags],
        env=os.environ | env | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert served.returncode != 0
    assert "device is 'gpu'" in served.stderr


@pytest.mark.parametrize("toolkit", ["rocm", "cuda"])
def test_an_images_server_may_not_dump_core(toolkit, tmp_path):
    (tmp_path / "mqa-server").write_text('#!/bin/sh\necho "$(ulimit -Hc)" "$@"')
    (tmp_path / "mqa-server").chmod(0o700)
    (entrypoint,) = map(json.loads, instructions(toolkit, "ENTRYPOINT"))
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert (
        run(*entrypoint, "serve", "--port=0", cwd=tmp_path, PATH=path).stdout
        == "0 serve --port=0\n"
    )
