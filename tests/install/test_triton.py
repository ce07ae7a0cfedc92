"""Which Triton an install ends with, for each kind of torch. Both are mock wheels."""

import pytest

from tests.install.support import Environment, mock_wheel


@pytest.fixture
def env(tmp_path, index):
    return Environment(tmp_path, index, without="^torch|^triton")


def install_torch(env, requires=()):
    torch = mock_wheel(env.folder, "torch", "2.10.0", {"torch/__init__.py": ""}, requires)
    env.run("pip", "install", *env.folder.glob("*triton*.whl"), torch)


def make_install(env, checkout, extra):
    """The step that comes before `make demo` or `make test`."""
    env.run("make", f"VENV={env.venv}", f"{env.venv}/.with-{extra}", cwd=checkout)


def whose_triton(env):
    return env.run("python", "-c", "import triton").strip()


@pytest.mark.parametrize(
    ("name", "extra"), [("triton-rocm", "test"), ("pytorch-triton-rocm", "base")]
)
def test_rocms_triton_stays(env, checkout, name, extra):
    mock_wheel(env.folder, name, "3.6.0", {"triton/__init__.py": "print('ROCm')"})
    install_torch(env, [name])
    env.run("pip", "install", checkout)
    assert whose_triton(env) == "ROCm"
    make_install(env, checkout, extra)
    assert whose_triton(env) == "ROCm"


def test_pypis_torch_brings_pypis_triton(env, checkout):
    requires = ["triton==3.9.0; platform_system == 'Linux'"]
    mock_wheel(env.folder, "torch", "2.10.0", {"torch/__init__.py": ""}, requires)
    env.run("pip", "install", f"--find-links={env.folder}", checkout)
    assert whose_triton(env) == "PyPI"


def test_make_adds_triton_to_a_cpu_torch(env, checkout):
    install_torch(env)
    make_install(env, checkout, "test")
    assert whose_triton(env) == "PyPI"
