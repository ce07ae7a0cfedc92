import pytest

from mqa_kernels import Device
from mqa_kernels.conformance.latent.faults import known_faults
from tests.support import FN

FAULTS = {fault.name: fault for fault in known_faults(FN, Device.of("cpu"))}


@pytest.mark.parametrize("name", FAULTS)
def test_a_known_fault_is_absent(target, name):
    """A check raises `Mismatch` unless it gets the exact answer."""
    fault = FAULTS[name]
    assert fault.check(fault.layout, Device.of(target.device), target.backend) is None
