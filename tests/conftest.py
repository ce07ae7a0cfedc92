"""Kernel tests run on each `target`: the CPU back end, Triton's interpreter, and a GPU's two.

With EMULATE=gfx942 or the like, the targets are that chip's two back ends instead.
"""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from mqa_client import Client
from mqa_kernels import Device
from mqa_server import Config, Server
from mqa_server.cli import app
from tests import interpreter

EMULATED = os.environ.get("EMULATE")
"""An AMD architecture whose code runs on the CPU, which then passes for that card."""

# Triton reads this when it is imported, so a process interprets or compiles, never both.
os.environ.setdefault("TRITON_INTERPRET", "0" if EMULATED or torch.cuda.is_available() else "1")

if EMULATED:
    from tests.amd.emulator.driver import emulate

    emulate(EMULATED)
    pytest_plugins = ["tests.amd.selection"]
else:
    collect_ignore = ["amd"]

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # For the servers that tests start.
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Target:
    device: str
    backend: str

    @property
    def interpreted(self):
        return self.device == "cpu" and self.backend != "torch" and not EMULATED

    @property
    def logits_tolerance(self):
        # Hopper's FP8 units accumulate with about 13 bits.
        return 1e-5 if self.device == "cpu" else 1e-3


def skip_without(backend):
    if backend not in Device.of("cuda").backends:
        pytest.skip(f"this GPU has no {backend} back end")


TARGETS = [
    pytest.param(Target("cpu", "torch"), id="cpu"),
    pytest.param(Target("cpu", "triton"), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(Target("cuda", "triton"), id="gpu", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", "gluon"), id="gluon", marks=pytest.mark.gpu),
]
EMULATED_TARGETS = [
    pytest.param(Target("cpu", backend), id=backend) for backend in ("triton", "gluon") if EMULATED
]


@pytest.fixture(scope="session", params=EMULATED_TARGETS or TARGETS)
def target(request):
    if request.param.device == "cuda" and torch.cuda.is_available():
        skip_without(request.param.backend)
    return request.param


@pytest.fixture(scope="session")
def kernel_target(target):
    if target.backend == "torch":
        pytest.skip("the torch back end has no planning kernels")
    return target


@pytest.fixture(scope="session")
def triton_target(kernel_target):
    if kernel_target.backend != "triton":
        pytest.skip("every back end has the same planning kernels")
    return kernel_target


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Some tests take many GiB, which their process would keep from the other workers."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    interpreting = os.environ["TRITON_INTERPRET"] == "1"
    if item.get_closest_marker("gpu") and (interpreting or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and not EMULATED:
        pytest.importorskip("triton")
        if not interpreting:
            pytest.skip("needs TRITON_INTERPRET=1")
        interpreter.speed_up()


@pytest.fixture(scope="session")
def serve():
    """Starts real servers on loopback, by default on the CPU. They stop when the tests end."""
    with ExitStack() as servers:

        def start(device="cpu", **settings):
            device = "cuda:0" if device == "cuda" else device
            config = Config(port=0, metrics_port=0, device=device, **settings)
            return servers.enter_context(Server(config))

        yield start


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, serve):
    return serve(request.param)


@pytest.fixture
def client(server):
    """A client of the shared server, whose caches are deleted after the test."""
    with Client(server.address) as client:
        yield client
        for cache in client.list_caches():
            client.delete_cache(cache.name)


@pytest.fixture(scope="session")
def cpu_selftest(tmp_path_factory):
    """The result and report of one whole self-test. Its users share the xdist group "selftest"."""
    path = tmp_path_factory.mktemp("selftest") / "report.json"
    command = ["selftest", f"--output={path}", "--device=cpu", "--backend=torch"]
    return CliRunner().invoke(app, command), json.loads(path.read_text())
