"""These tests also run on Hopper's back end, and on both Gluon bodies in the interpreter."""

import pytest
import torch

from mqa_kernels import Device
from tests.conftest import EMULATED_TARGETS, Target, skip_without


def on(device, backend):
    marks = (
        [pytest.mark.gpu] if device == "cuda" else [pytest.mark.interpreter] * (backend != "torch")
    )
    return pytest.param(Target(device, backend), id=f"{device}-{backend}", marks=marks)


BODIES = ("triton", "gluon", "gluon_hopper")


@pytest.fixture(
    scope="module",
    params=EMULATED_TARGETS
    or [on("cpu", "torch"), *(on(where, body) for where in ("cpu", "cuda") for body in BODIES)],
)
def target(request):
    target = request.param
    if target.device == "cuda" and torch.cuda.is_available():
        skip_without(target.backend)
    if not target.interpreted or target.backend == "triton":
        yield target
        return
    from tests import gluon_interpreter

    with pytest.MonkeyPatch.context() as patch:
        gluon_interpreter.install(patch)
        patch.setattr(Device, "backends", ("torch", *BODIES))
        yield target


@pytest.fixture(scope="module")
def kernel_target(target):
    if target.backend == "torch":
        pytest.skip("the torch back end has no kernels")
    return target


@pytest.fixture(autouse=True)
def _interpret_gluon_sparingly(request):
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    is_slow = target and target.interpreted and target.backend != "triton"
    if is_slow and not request.node.get_closest_marker("every_body"):
        pytest.skip("Gluon is slow to interpret, and this test is of code that it shares")
