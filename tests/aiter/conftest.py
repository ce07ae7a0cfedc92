import pytest

from mqa_kernels import Device
from mqa_kernels.operators import forget_recordings
from tests.aiter.support import GPU
from tests.conftest import EMULATED


@pytest.fixture(params=["interpreter"] if EMULATED else ["cpu", GPU])
def device(request, monkeypatch):
    """With "interpreter", CPU tensors take the path that a GPU's do."""
    monkeypatch.delenv("MQA_KERNELS_CHECK", raising=False)
    forget_recordings()
    if request.param != "interpreter":
        return request.param
    if not EMULATED:  # An emulated card keeps its own defaults, Gluon among them.
        monkeypatch.setattr(Device, "backends", ("triton", "torch"))
    return "cpu"


@pytest.fixture
def fp8_tolerance(device):
    # Hopper's FP8 units accumulate with about 13 bits.
    return 1e-5 if device == "cpu" else 1e-3
